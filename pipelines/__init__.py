"""The stages, and the runner that takes a recipe through them."""
