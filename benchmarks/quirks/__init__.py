"""Real training runs with planted reward quirks, and sound runs, on which `whyrl audit` is scored."""
