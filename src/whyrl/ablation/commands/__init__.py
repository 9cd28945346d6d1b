"""A run of TRL or verl is ablated with the user's own training command. Read `ablate.py` for the outline."""
