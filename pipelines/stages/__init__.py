"""One module or package for each stage.

A stage's `work(context)`, if it has one, runs on every process and skips what is done. Then its
`finish(context)` runs on one, and returns the counts for the manifest.
"""
