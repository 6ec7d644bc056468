"""Which of a program's modules a call runs, and on what."""

from typing import Any, NamedTuple

from fxhlo.backends.pjrt import Pjrt
from fxhlo.backends.protocol import Backend
from fxhlo.lowering import Lowered
from fxhlo.transforms import checks, large_constants, modules


class Part(NamedTuple):
    module: Any
    backend: Backend


class Plan:
    """A back end that is not ours gets exactly the module that is dumped, so XLA checks its data first, on the CPU."""

    def __init__(self, lowered: Lowered, backend: Backend) -> None:
        tensors = lowered.weights.tensors
        self.measuring = self.whole = Part(
            large_constants.written_out(lowered.template, tensors) if backend.is_foreign else lowered.template, backend
        )
        self.first: Part | None = None  # it gives only a status
        self.whole_has_status = lowered.signature.has_status
        if lowered.checks is None:
            pass
        elif backend.is_foreign:
            modules.keep_result(status := modules.clone(lowered.checks), -1)
            status = large_constants.written_out(status, tensors)
            if "stablehlo.custom_call" not in modules.op_counts(status):  # which only that back end knows
                self.first = Part(status, Pjrt("cpu"))
        elif checks.gives_all(lowered.checks):
            self.whole, self.whole_has_status = Part(lowered.checks, backend), True
        else:
            self.first = Part(lowered.checks, backend)
        reporting = self.whole if self.whole_has_status else self.first
        self.messages = checks.messages_of(reporting.module) if reporting else ()
        running = [part.module for part in (self.whole, self.first) if part]
        names = sorted({name for module in running for name in large_constants.named_in(module).values()})
        self.large = {name: tensors[name] for name in names}
        self.constants = [backend.put_weight(name, tensor, is_state=False) for name, tensor in self.large.items()]
        self.has_fast_path = not (reporting or names) and lowered.signature.is_plain
