"""A rank that `parallel.devices` has started."""

import sys

from whyrl.parallel.world import follow

if __name__ == "__main__":
    follow(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
