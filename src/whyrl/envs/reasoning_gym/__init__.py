"""The tasks of the reasoning-gym library are data sources here, and each is graded by its own scorer."""
