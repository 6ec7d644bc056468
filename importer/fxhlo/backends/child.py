"""Runs a back end in a child process, so that its crashes and hangs can be survived and reported."""

import contextlib
import functools
import importlib.machinery
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from multiprocessing import connection
from typing import Any

import cloudpickle
import numpy as np

from fxhlo import backends
from fxhlo.backends import protocol
from fxhlo.backends.protocol import BackendFailure, ProtocolError
from fxhlo_maps.errors import Error

_LAST_WORDS = 2000  # bytes of what a child wrote before it died
_START = "import sys; sys.path[:] = sys.argv[2:]; from fxhlo.backends.child import serve; serve(int(sys.argv[1]))"


class Child:
    """A back end of the function kind. One process serves all calls, and another takes its place when it dies."""

    def __init__(self, backend: Any, timeout: float, cache: str | os.PathLike[str] | None = None) -> None:
        if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not timeout > 0:
            raise ValueError(f"timeout is a number of seconds above 0, not {timeout!r}")
        self.__name__, self._timeout = backends.name_of(backend), timeout
        self._backend = _pickled((backend, cache))
        self._start()

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *_: Any) -> None:
        self._running.close()

    def __call__(self, module: bytes, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        try:
            self.wait_until_ready()
            self._line.send((module, list(arrays)))
            if not self._line.poll(min(self._timeout, 2e6)):
                raise self._lost("hang", f"it gave no answer in {self._timeout:g} seconds")
            answer = self._line.recv()
        except (EOFError, OSError):
            raise self._lost("crash", _cause_of_death(self._process.wait())) from None
        sys.stderr.write(self._output())
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _start(self) -> None:
        """The child loads its libraries while the caller goes on."""
        self._running, self._is_ready, self._read = contextlib.ExitStack(), False, 0
        self._log = self._running.enter_context(tempfile.TemporaryFile("a+b"))  # noqa: SIM115
        self._line, theirs = connection.Pipe()
        self._running.enter_context(self._line)
        with theirs:
            command = [sys.executable, "-u", "-c", _START, str(theirs.fileno()), *map(str, sys.path)]
            streams: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": self._log, "stderr": self._log}
            self._process = subprocess.Popen(command, pass_fds=[theirs.fileno()], start_new_session=True, **streams)
        self._running.enter_context(self._process)
        self._running.callback(_end_group, self._process.pid)

    def wait_until_ready(self) -> None:
        if self._is_ready:
            return
        try:
            self._line.send_bytes(self._backend)
            problem = self._line.recv()
        except (EOFError, OSError):
            problem = f"{_cause_of_death(self._process.wait())}\n{self._output()[-_LAST_WORDS:]}"
        if problem:
            raise ProtocolError(f"the back end cannot be loaded in a child process: {problem}")
        self._is_ready = True

    def _output(self) -> str:
        """What the child has written since the last look."""
        self._log.seek(self._read)
        written = self._log.read()
        self._read += len(written)
        return written.decode(errors="replace")

    def _lost(self, kind: str, cause: str) -> BackendFailure:
        failure = BackendFailure(kind, f"{cause}\n{self._output()[-_LAST_WORDS:]}".strip())
        self._running.close()
        self._start()
        return failure


def _pickled(backend: tuple[Any, Any]) -> bytes:
    """The code of a test file or a notebook goes along, since the child could not import it."""
    home = sys.modules.get(getattr(backend[0], "__module__", None) or "")
    is_private = home is not None and not importlib.machinery.PathFinder.find_spec(home.__name__.partition(".")[0])
    with contextlib.ExitStack() as undo:
        if is_private and home.__name__ not in cloudpickle.list_registry_pickle_by_value():  # type: ignore[union-attr]
            cloudpickle.register_pickle_by_value(home)
            undo.callback(cloudpickle.unregister_pickle_by_value, home)
        try:
            return cloudpickle.dumps(backend)
        except (pickle.PicklingError, TypeError, ValueError) as error:
            raise Error(
                f"with a timeout the back end runs in a child process, so it must be picklable: {error}"
            ) from error


def _cause_of_death(status: int) -> str:
    return f"it ended with the status {status}" if status >= 0 else f"it was ended by {signal.Signals(-status).name}"


def _end_group(leader: int) -> None:
    """With any compiler that the child has started."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def _end_with(parent: int) -> None:
    os.read(parent, 1)  # nothing is written, so this returns when the parent has gone
    _end_group(os.getpid())


def serve(descriptor: int) -> None:
    """The child's life. It ends with its parent's, even in the middle of a call."""
    parent, line = os.dup(0), connection.Connection(descriptor)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.set_inheritable(descriptor, False)
    threading.Thread(target=_end_with, args=[parent], daemon=True).start()
    try:
        backend, cache = pickle.loads(line.recv_bytes())
        if not callable(backend):
            backends.find(backend)
    except Exception as error:
        line.send(protocol.message_of(error))
        return
    line.send(None)
    load = functools.lru_cache(4)(functools.partial(backends.load, backend=backend, cache=cache))
    while True:
        module, arrays = line.recv()
        try:
            line.send(load(module)(arrays))
        except ProtocolError as error:
            line.send(error)
        except Exception as error:
            line.send(BackendFailure("refused", protocol.message_of(error)))
