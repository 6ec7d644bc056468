"""The last way to trace a model: every size and integer that comes from data is the example's, and is checked."""

from typing import Any

import torch

from fxhlo.adapters import torch_internals as internals
from fxhlo.capture.graphs import map_leaves, type_of
from fxhlo.tracing.questions import Questions
from fxhlo.tracing.tape import Varies
from fxhlo_maps.schemas import Op


class KnownSizes(internals.TorchDispatchMode):
    """So neither Python nor an op meets a symbol for one."""

    supports_higher_order_operators = True

    def __init__(self, paths: Questions) -> None:
        super().__init__()
        self._paths = paths

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        return map_leaves(self._known, result) if self._paths.recorder.readers else result

    def _known(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.SymInt) and self._is_unknown(leaf):
            return int(leaf)
        if not (isinstance(leaf, internals.FakeTensor) and any(map(self._is_unknown, leaf.shape))):
            return leaf
        for axis, size in enumerate(leaf.shape):
            if self._is_unknown(size):
                leaf = leaf.narrow(axis, 0, int(size))
        return leaf.clone(memory_format=torch.contiguous_format)  # or its strides would keep the symbol

    def _is_unknown(self, size: Any) -> bool:
        recorder = self._paths.recorder
        return bool(recorder.facts.from_data(type_of(size))) and recorder.varies(size) != Varies.AT_RANDOM
