"""The math grader extracts a completion's answer and compares it with the reference. Start at `grader.py`."""
