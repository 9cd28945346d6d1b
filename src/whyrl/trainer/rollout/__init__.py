"""From messages to exact tokens."""
