"""Tasks and their grading. They speak messages, never tokens."""
