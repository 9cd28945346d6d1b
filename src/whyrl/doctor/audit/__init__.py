"""The audit measures what an agent does over training, from the episodes that its run logged."""
