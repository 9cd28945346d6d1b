"""These are thin adapters for other trainers. Each module imports its own trainer's libraries, and this one none."""
