"""Sample order, triplets, pairs and batches."""
