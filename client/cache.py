"""A bounded cache that threads share."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

_Value = TypeVar("_Value")


class Cache(Generic[_Value]):
    """The `size` entries that were used last, besides pinned ones, which stay."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.pinned: dict[Hashable, _Value] = {}
        self._recent: OrderedDict[Hashable, _Value] = OrderedDict()
        self.lock = threading.Lock()

    def get(self, key: Hashable) -> _Value | None:
        with self.lock:
            if key in self._recent:
                self._recent.move_to_end(key)
                return self._recent[key]
        return self.pinned.get(key)

    def put(self, key: Hashable, value: _Value) -> None:
        with self.lock:
            self._recent[key] = value
            if len(self._recent) > self.size:
                self._recent.popitem(last=False)
