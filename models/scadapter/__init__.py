"""SCAdapter in the paper's order: extractors (Eq. 1), csadain (2-4), attention (5-8), objective."""
