"""`Run`, the run folder and its manifest."""

from whyrl.runs.run import Crash, Run, Sample, Signal

__all__ = ["Crash", "Run", "Sample", "Signal"]
