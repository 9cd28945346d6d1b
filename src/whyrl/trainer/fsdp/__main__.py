"""The entry point of a worker rank that `parallel.devices` has started."""

import sys

from whyrl.trainer.fsdp.worker import run_worker

if __name__ == "__main__":
    run_worker(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
