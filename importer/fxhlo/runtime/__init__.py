"""One call of a module: its guards, its executables, its weights and state, and the fast path."""

from fxhlo.runtime.calls import Runtime

__all__ = ["Runtime"]
