"""Intervals, paired tests, pass@k, budgets and change points."""
