"""The trainer writes runs and the doctor reads them. This package holds their common formats, `Run` above all."""

from whyrl.runs.run import Crash, Run, Sample, Signal

__all__ = ["Crash", "Run", "Sample", "Signal"]
