"""Slow work that the episodes of a group all ask for at the same moment."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

Value = TypeVar("Value")


class Memo(Generic[Value]):
    """Keeps the latest `size` values. The first to ask does the work while the others wait; a failure is not kept.

    A value that is not `final` goes to those who waited for it, and the next to ask does the work again.
    """

    def __init__(self, size: int, final: Callable[[Value], bool] = lambda _: True) -> None:
        self.size, self.final, self.lock = size, final, threading.Lock()
        self.slots: OrderedDict[Hashable, tuple[threading.Lock, list[Value]]] = OrderedDict()

    def get(self, key: Hashable, work: Callable[[], Value]) -> Value:
        with self.lock:
            turn, values = self.slots.setdefault(key, (threading.Lock(), []))
            self.slots.move_to_end(key)
            if len(self.slots) > self.size:
                self.slots.popitem(last=False)
        with turn:
            if not values:
                values.append(work())
                if not self.final(values[0]):
                    with self.lock:
                        self.slots.pop(key, None)
            return values[0]
