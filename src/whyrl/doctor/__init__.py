"""From a `Run` to a `Diagnosis`."""

from whyrl.doctor.examination import examine

__all__ = ["examine"]
