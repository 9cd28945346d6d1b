"""A recipe is the typed configuration of a run. `sections.py` declares its keys, and `load.py` reads one."""
