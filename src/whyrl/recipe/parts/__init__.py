"""The tables of what a run can do without: a module each."""
