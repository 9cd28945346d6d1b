"""The trainer turns a recipe into a model. `launch.py` starts a run, and `loop.py` shows one whole step."""
