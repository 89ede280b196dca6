"""What a recipe will cost in operations, disk, downloads and memory, without its weights."""
