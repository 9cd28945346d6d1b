import sys

# On Linux these tests are never skipped: without a sandbox they fail, and say how to get one.
collect_ignore_glob = [] if sys.platform == "linux" else ["test_*.py"]
