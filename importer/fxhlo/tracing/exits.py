"""A path that ends the process or enters the debugger, as after a test for NaN, counts as one that raises."""

import builtins
import contextlib
import functools
import os
import pdb
from collections.abc import Iterator
from typing import Any

from fxhlo.adapters.patching import intercepted
from fxhlo.tracing.questions import Questions


@contextlib.contextmanager
def allowed(paths: Questions) -> Iterator[None]:
    def stop(name: str, original: Any, *args: Any, **kwargs: Any) -> Any:
        if paths.recorder.when:
            raise SystemExit(f"it calls {name}")
        return original(*args, **kwargs)

    calls = [(builtins, name) for name in ("exit", "quit", "breakpoint") if hasattr(builtins, name)]
    with contextlib.ExitStack() as undo:
        for owner, name in (*calls, (pdb, "set_trace"), (os, "_exit")):
            undo.enter_context(intercepted(owner, name, functools.partial(stop, name)))
        yield
