"""The guard watches a run with the doctor, and chooses its remedies and the checkpoints to keep."""
