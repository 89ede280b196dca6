"""Teachers, which show a photo in the style of any reference. They make triplets, and no more."""
