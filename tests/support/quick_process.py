"""These settings make a process of the test suite quicker, and change nothing that a test can see."""

import gc
import os


def speed_up():
    # A test kills a process, and never the machine, so the page cache is as durable as the disk.
    os.fsync = lambda descriptor: None
    # PyTorch and transformers leave a million objects, and each full collection would visit them all.
    gc.freeze()
    gc.set_threshold(20_000, 20, 50)
