"""This package runs the hidden tests inside a sandbox, where it is named `_whyrl`.

The task's Python runs it and may be as old as 3.5, so it uses the standard library alone, and relative imports.
That version has no f-strings and no annotations of variables, so types are given in comments.
"""
