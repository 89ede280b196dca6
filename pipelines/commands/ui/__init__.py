"""`scadapter ui`: the command `stylize` behind a page on this machine."""
