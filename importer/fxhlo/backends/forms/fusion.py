"""Keeps XLA from computing a value many times over. Its fusions copy every cheap op into each reader."""

import math
from collections.abc import Iterator
from typing import Any

from fxhlo.transforms import editing
from fxhlo.transforms.elementwise import ELEMENTWISE
from fxhlo.transforms.modules import operations_in
from fxhlo_maps import hlo

_FEWEST_ELEMENTS, _FEWEST_REPEATED, _FEWEST_REPEATS = 2**14, 2**10, 8
_REPEATERS, _TABLE = editing.op_names("broadcast_in_dim gather"), ("stablehlo.gather", 0)
_KERNELS = editing.op_names("dot_general convolution reduce reduce_window")  # which read their operands from memory


def store_sums(module: Any) -> None:
    """Those that a kernel reads, and so are stored anyway. Or a stage's last block would add up all the residuals."""
    reads: dict[Any, set[Any]] = {}  # the whole arrays from which a fusion would compute each value
    with editing.editing(module):
        for op in operations_in(module.operation):
            if (op.name not in ELEMENTWISE and op.name != "stablehlo.reshape") or not _is_large(op.result):
                continue
            arrays = {each for x in op.operands if _is_whole(x) for each in reads.get(x, [x])}
            readers = {*_readers(op.result)}
            if len(arrays) > 1 and len(readers) > 1 and any(each.name in _KERNELS for each in readers):
                editing.wrap(op, lambda x: hlo.barrier([x])[0])
            else:
                reads[op.result] = arrays


def store_repeated(module: Any) -> None:
    """What is broadcast, and the indices and the table of a gather, would be computed for each element anew."""
    with editing.editing(module):
        for op in operations_in(module.operation):
            if op.name in _REPEATERS and _is_large(op.result):
                for at, x in enumerate(op.operands):
                    is_repeated = _elements(x) * _FEWEST_REPEATS <= _elements(op.result) or (op.name, at) == _TABLE
                    if is_repeated and _elements(x) >= _FEWEST_REPEATED and _is_computed(x):
                        with editing.before(op):
                            op.operands[at] = hlo.barrier([editing.value(x)])[0].handle


def _is_computed(handle: Any) -> bool:
    while (source := editing.producer(handle)) and source.name == "stablehlo.reshape":
        handle = source.operands[0]
    return source is not None and (source.name in ELEMENTWISE or source.name.endswith(("concatenate", "transpose")))


def _elements(handle: Any) -> int:
    return math.prod(handle.type.shape) if handle.type.has_static_shape else 0


def _is_large(handle: Any) -> bool:
    return _elements(handle) >= _FEWEST_ELEMENTS


def _is_whole(handle: Any) -> bool:
    source = editing.producer(handle)
    return _is_large(handle) and not (source and source.name.endswith(("broadcast_in_dim", "constant", "iota")))


def _readers(handle: Any) -> Iterator[Any]:
    for user in (use.owner.operation for use in handle.uses):
        yield from _readers(user.result) if user.name == "stablehlo.reshape" else [user]
