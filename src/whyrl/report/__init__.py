"""Terminal, Markdown and HTML views of a diagnosis."""
