"""What a call has to know about its process: signals and forks."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any

from fxhlo.adapters import xla
from fxhlo_maps.errors import Error

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGALRM", "SIGUSR1", "SIGUSR2")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]

lost_its_threads = False


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Python's signal handlers, and so Ctrl-C, wait for the end of the block."""
    is_main = threading.current_thread() is threading.main_thread()  # no other thread runs them
    handlers = {each: handler for each in _SIGNALS if callable(handler := signal.getsignal(each))} if is_main else {}
    caught: list[tuple[Any, Any]] = []
    is_over = False

    def postpone(number: Any, frame: Any) -> None:
        if is_over:  # a signal cut the restoring short
            handlers[number](number, frame)
        caught.append((number, frame))

    try:
        for number in handlers:
            signal.signal(number, postpone)
        yield
    finally:
        is_over = True
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number, frame in caught:
            handlers[number](number, frame)


def refuse_after_fork() -> None:
    if lost_its_threads:
        raise Error(
            "XLA cannot run in a process that was forked after it had started, and would hang. "
            'Start the process with multiprocessing\'s "spawn" or "forkserver" method'
        )


def _note_fork() -> None:
    global lost_its_threads
    lost_its_threads = xla.has_started()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
