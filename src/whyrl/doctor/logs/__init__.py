"""Other frameworks' logs, and whyrl's own, read into `Run`s.

source -> formats (a module each) -> Log -> build (keys, steps, traps, settings) -> Run -> merge
"""

from whyrl.doctor.logs.reading import check_mapping, read, read_history
from whyrl.doctor.logs.run_folder import settings_in
from whyrl.doctor.logs.source import read_lines

__all__ = ["check_mapping", "read", "read_history", "read_lines", "settings_in"]
