"""Read runs from experiment trackers, which hold them in a database or on a server rather than in a log file."""
