"""This package reads the logs of whyrl and of other frameworks into `Run`s. Start at `reading.read`."""

from whyrl.doctor.logs.reading import check_mapping, read, read_history
from whyrl.doctor.logs.run_folder import settings_in

__all__ = ["check_mapping", "read", "read_history", "settings_in"]
