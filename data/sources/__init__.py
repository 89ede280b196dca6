"""Where images come from: folders, tables of URLs, and WebDataset mirrors."""
