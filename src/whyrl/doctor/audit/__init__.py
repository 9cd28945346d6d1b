"""What an agent does over training, read from the episodes that its run logged."""
