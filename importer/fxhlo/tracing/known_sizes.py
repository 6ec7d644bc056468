"""Sizes from data that are traced as the example's: those that follow from constants, or as a last resort, all."""

from typing import Any

import torch

from fxhlo.adapters import torch_internals as internals
from fxhlo.capture.graphs import map_leaves, type_of
from fxhlo.tracing.paths import Paths
from fxhlo.tracing.tape import Varies
from fxhlo_maps.schemas import Op


class KnownSizes(internals.TorchDispatchMode):
    """Neither Python nor an op meets a symbol for such a size."""

    supports_higher_order_operators = True

    def __init__(self, paths: Paths) -> None:
        super().__init__()
        self._recorder = paths.recorder

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        return map_leaves(self._known, result) if self._recorder.readers else result

    def _known(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.SymInt) and self._is_known(leaf):
            return int(leaf)
        if not (isinstance(leaf, internals.FakeTensor) and any(map(self._is_known, leaf.shape))):
            return leaf
        for axis, size in enumerate(leaf.shape):
            if self._is_known(size):
                leaf = leaf.narrow(axis, 0, int(size))
        return leaf.clone(memory_format=torch.contiguous_format)  # or its strides would keep the symbol

    def _is_known(self, size: Any) -> bool:
        most = Varies.WITH_DATA if self._recorder.plan.knows_sizes else Varies.NEVER
        return bool(self._recorder.facts.from_data(type_of(size))) and self._recorder.varies(size) <= most
