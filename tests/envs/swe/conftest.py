import sys

# On Linux these tests are never skipped: without a sandbox they fail, with the cure.
collect_ignore_glob = [] if sys.platform == "linux" else ["test_*.py"]
