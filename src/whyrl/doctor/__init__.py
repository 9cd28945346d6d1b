"""The doctor turns any trainer's log into a diagnosis, without PyTorch. Start at `diagnose.py`."""
