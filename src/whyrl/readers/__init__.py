"""Other frameworks' logs, and whyrl's own, read into `Run`s.

source -> formats (a module each) -> Log -> build (keys, steps, traps, settings) -> Run -> merge
"""

from whyrl.readers.reading import read

__all__ = ["read"]
