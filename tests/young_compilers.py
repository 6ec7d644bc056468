"""Back ends that fail as young compilers do."""

import ctypes
import sys
import time

from fxhlo import backends
from fxhlo.transforms import modules, serializing


def has(module, op):
    return f"stablehlo.{op}" in modules.op_counts(serializing.from_portable(module))


def lacking(*ops, backend=backends.run):
    def refusing(module, arrays):
        for op in ops:
            if has(module, op):
                raise NotImplementedError(f"no kernel for {op}")
        return backend(module, arrays)

    return refusing


def limited(backend, results=10**6, ops=10**6):
    def small(module, arrays):
        parsed = serializing.from_portable(module)
        if len(modules.result_types(parsed)) > results or modules.op_counts(parsed).total() > ops:
            raise MemoryError("the module is too large")
        return backend(module, arrays)

    return small


def fragile(module, arrays):
    """Crashes on a sine, hangs on a cosine, and chatters."""
    print("compiling")
    if has(module, "sine"):
        print("assertion failed in the sine kernel", file=sys.stderr)
        ctypes.string_at(0)
    if has(module, "cosine"):
        time.sleep(600)
    return backends.run(module, arrays, "interpreter")


class Counting:
    def __init__(self, backend=backends.run):
        self.backend, self.modules, self.result_bytes = backend, set(), []

    def __call__(self, module, arrays):
        self.modules.add(module)
        results = self.backend(module, arrays)
        self.result_bytes.append(sum(result.nbytes for result in results))
        return results
