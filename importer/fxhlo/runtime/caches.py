"""A cache for what is dear to make."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

EXECUTABLES_KEPT = 64
CALLS_KEPT = 1024  # of those that differ in their sizes


class BoundedCache:
    """Keeps the entries used last. Threads that want the same missing entry wait for one of them to make it."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._entries: OrderedDict[Hashable, Any] = OrderedDict()
        self._lock, self._making = threading.Lock(), threading.Lock()

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: Hashable, make: Callable[[], Any]) -> Any:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
                return self._entries[key]
        with self._making:
            entry = self._entries[key] if key in self._entries else make()
            with self._lock:
                self._entries[key] = entry
                if len(self._entries) > self._limit:
                    self._entries.popitem(last=False)
        return entry
