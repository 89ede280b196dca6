"""What the commands do, other than running stages."""
