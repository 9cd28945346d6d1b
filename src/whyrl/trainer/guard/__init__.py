"""The doctor inside training: when to step in, what to change, and how to go back."""
