"""A recipe is the typed configuration of a run. `schema.py` declares its keys, and `load.py` reads one."""
