"""The search environment answers questions with a search tool. Start at `environment.py`."""
