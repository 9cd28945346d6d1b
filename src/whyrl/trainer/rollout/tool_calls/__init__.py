"""Tool-call formats: the chat template's own where it can be inferred, and plain tags otherwise."""
