"""The typed recipe, its validation, and the built-in recipes."""
