"""Finding and reading weights: the hub, single files, exports and licences."""
