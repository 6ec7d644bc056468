"""Finds the ops whose subnormal results matter, because a later op would turn a 0 in their place into another answer.

Those later ops magnify: `log`, a division, `rsqrt`, a comparison with 0. Most are safe, since their operand is a
softmax's total or has an epsilon added. For the rest, all that leads to the operand has to keep subnormal numbers.
"""

import enum
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from jax.extend.mlir import ir

from fxhlo.signature import attributes
from fxhlo.transforms import modules
from fxhlo.transforms.editing import MOVES, constant_values, is_outside_reductions, op_names, producer
from fxhlo.transforms.modules import operations_in, terminator


class Least(enum.IntEnum):
    """How near to 0 a value can come."""

    FAR = 0  # it is no nearer than rounding can tell, and nor is its sum with anything
    ZERO = 1  # it may be exactly 0, but is not subnormal
    GIVEN = 2  # it is subnormal only if the caller's data is
    PRODUCT = 3
    EXPONENTIAL = 4  # which ordinary data makes subnormal


_SUMS = op_names("add subtract")
_PRODUCTS = op_names("multiply divide power")
_MATRIX_PRODUCTS = op_names("dot_general convolution")
_EXPONENTIALS = op_names("exponential logistic")
_FOLDS = op_names("reduce reduce_window scatter sort")
_KEEP_SMALL = op_names("""negate abs sqrt cbrt sine tan tanh log_plus_one exponential_minus_one maximum minimum clamp
    remainder atan2 convert""")
# XLA's partitioner makes sums over devices of these, and LLVM a minimum or a maximum of a selection.
_FLUSHING_MOVES = op_names("gather dynamic_slice slice concatenate pad select")
_INVERSES = op_names("divide remainder rsqrt")
_KEEP_HUGE = MOVES | op_names("negate abs convert multiply")
_WHOLE = op_names("floor ceil round_nearest_even round_nearest_afz sign iota dynamic_iota")
_STEPS = op_names("compare sign floor ceil convert bitcast_convert sort reduce reduce_window")

_LOST = 2.0**-100  # beside a number of this size or more, no subnormal one shows
_HUGE = 2.0**40  # a factor that counts as magnifying
_FEW_TERMS = 2**22  # a matrix product of so many costs little in float64


def ops_to_carry(module: Any) -> list[Any]:
    """In the module's order."""
    analysis = _Analysis(modules.main_of(module))
    carried = {operation for operation in analysis.operations if analysis.magnifies(operation)}
    pending, seen = [operand for operation in carried for operand in _floats(operation.operands)], set()
    while pending:
        handle = pending.pop()
        if handle in seen or analysis.least[handle] < Least.GIVEN:
            continue
        seen.add(handle)
        source = producer(handle)
        if source is None or source.name in MOVES:
            pending += _sources(handle)
            if source and source.name in _FLUSHING_MOVES and analysis.least[handle] == Least.EXPONENTIAL:
                carried.add(source)
        elif source.name in _SUMS | _PRODUCTS | _MATRIX_PRODUCTS | _EXPONENTIALS | _FOLDS | _KEEP_SMALL:
            carried.add(source)
            pending += [] if source.name in _EXPONENTIALS else _floats(source.operands)
    return [each for each in analysis.operations if each in carried and each.name != "stablehlo.bitcast_convert"]


def _floats(handles: Any) -> list[Any]:
    return [each for each in handles if isinstance(each.type.element_type, ir.FloatType)]


def _sources(handle: Any) -> list[Any]:
    """The values that this one holds elements of."""
    source = producer(handle)
    owner = source or handle.owner.owner.operation
    position = handle.result_number if source else handle.arg_number
    if owner.name == "stablehlo.while":
        return [owner.operands[position], terminator(owner.regions[1]).operands[position]]
    if owner.name == "stablehlo.if":
        return [terminator(branch).operands[position] for branch in owner.regions]
    return [owner.operands[position]] if owner.name == "stablehlo.optimization_barrier" else _floats(owner.operands)


class _Analysis:
    def __init__(self, main: Any) -> None:
        self.operations = [each for each in operations_in(main)[:-1] if is_outside_reductions(each)]
        arguments = list(main.regions[0].blocks[0].arguments)
        rows = zip(arguments, attributes.read(main, "arg_attrs"))
        self.least = dict.fromkeys(arguments, Least.GIVEN)
        # Numbers and vectors that follow from the weights alone: an epsilon, a bias, a learning rate.
        self.settings = {each for each, row in rows if attributes.is_weight(row) and each.type.rank <= 1}
        self.huge: set[Any] = set()
        loops = [each for each in self.operations if each.name == "stablehlo.while"]
        carried = [each for loop in loops for part in loop.regions for each in _floats(part.blocks[0].arguments)]
        self.least |= dict.fromkeys(carried, Least.FAR)
        while True:
            for operation in self.operations:
                for result in _floats(operation.results):
                    self._visit(operation, result)
            entering = {each: max(map(self.least.__getitem__, [each, *_sources(each)])) for each in carried}
            if entering.items() <= self.least.items():
                break
            self.least |= entering

    def _visit(self, operation: Any, result: Any) -> None:
        name, operands = operation.name, _floats(operation.operands)
        least = self._least(operation, result, operands)
        is_ordinary = least < Least.EXPONENTIAL or not result.type.rank
        if is_ordinary and not self.settings.isdisjoint(operands) and all(map(self._is_fixed, operands)):
            if result.type.rank <= 1 or name.endswith("reshape"):
                self.settings.add(result)
            if name.endswith("broadcast_in_dim") or not result.type.rank:
                least = Least.FAR
        self.least[result] = least
        if name == "stablehlo.constant":
            is_huge = _HUGE <= _magnitudes(result)[1] < math.inf
        else:
            is_share = name == "stablehlo.divide" and self.least[operands[0]] >= self.least[operands[1]]  # of a total
            is_huge = self._inverts(operation) and not is_share
            is_huge |= name in _KEEP_HUGE and not self.huge.isdisjoint(operands)
        if is_huge:
            self.huge.add(result)

    def _is_fixed(self, handle: Any) -> bool:
        return handle in self.settings or constant_values(handle) is not None

    def _least(self, operation: Any, result: Any, operands: list[Any]) -> Least:
        name = operation.name
        if name == "stablehlo.constant":
            return _least_of_constant(constant_values(result))
        given = [self._addend(each) if name in _SUMS else self.least[each] for each in operands]
        if name in MOVES:
            return max(self.least[each] for each in _sources(result))
        if name in _WHOLE or (name == "stablehlo.convert" and (not given or _has_a_short_range(operands[0]))):
            return Least.ZERO
        if name in _SUMS:
            if any(map(_is_probability, operands)) and not self.settings.isdisjoint(map(_unmoved, operands)):
                return Least.EXPONENTIAL  # the setting may be 0
            return Least.FAR if Least.FAR in given else max(given)
        if name == "stablehlo.maximum" and any(_magnitudes(each, signed=True)[0] >= _LOST for each in operands):
            return Least.FAR
        if name in _EXPONENTIALS:
            return Least.EXPONENTIAL
        if name in _PRODUCTS:
            return self._least_of_product(name, *operands)
        if name in _MATRIX_PRODUCTS:
            is_cheap = name == "stablehlo.dot_general" and _terms(operation) <= _FEW_TERMS
            return Least.PRODUCT if is_cheap or Least.EXPONENTIAL in given else Least.FAR
        if name in _FOLDS:
            if _is_softmax_total(operation):
                return Least.FAR
            return Least.EXPONENTIAL if _folds_by(operation, "multiply") else max(given)
        if name in _KEEP_SMALL:
            return max(given, default=Least.ZERO)  # complex numbers are not followed
        return Least.FAR if name in op_names("log cosine rsqrt") else Least.GIVEN

    def _addend(self, handle: Any) -> Least:
        return Least.FAR if handle in self.settings and not handle.type.rank else self.least[handle]

    def _least_of_product(self, name: str, a: Any, b: Any) -> Least:
        if name == "stablehlo.power":
            return Least.EXPONENTIAL
        if "stablehlo.logistic" in (_name_of(a), _name_of(b)):  # a gate, which leaves some of a layer's units open
            return Least.PRODUCT
        for factor, other in ((b, a), (a, b))[: 2 if name == "stablehlo.multiply" else 1]:
            low, high = _magnitudes(factor)
            if low > 1 / _HUGE and high < _HUGE:
                return self.least[other]
        return max(Least.PRODUCT, self.least[a], self.least[b] if name == "stablehlo.multiply" else Least.FAR)

    def magnifies(self, operation: Any) -> bool:
        name, operands = operation.name, _floats(operation.operands)
        given = [self.least[each] for each in operands]
        if max(given, default=Least.FAR) < Least.GIVEN:
            return False
        if name in ("stablehlo.log", "stablehlo.atan2"):
            return Least.FAR not in given
        if name == "stablehlo.multiply":
            return any(self._is_huge(a, self.least[b]) for a, b in (operands, operands[::-1]))
        if name in _STEPS:
            return self._is_step(operation, operands) and any(map(self._shows_in_a_step, operands))
        return self._inverts(operation) or (name == "stablehlo.divide" and _magnitudes(operands[1])[1] < 1 / _HUGE)

    def _inverts(self, operation: Any) -> bool:
        name, operands = operation.name, operation.operands
        if name == "stablehlo.power":
            return self.least[operands[0]] >= Least.GIVEN and not _magnitudes(operands[1], signed=True)[0] >= 1
        return name in _INVERSES and self._addend(operands[len(operands) - 1]) >= Least.GIVEN

    def _is_huge(self, factor: Any, other: Least) -> bool:
        is_exponential = other == Least.EXPONENTIAL and _name_of(_unmoved(factor)) == "stablehlo.exponential"
        return other >= Least.GIVEN and (factor in self.huge or is_exponential)

    def _is_step(self, operation: Any, operands: list[Any]) -> bool:
        """Whether the result jumps where an operand is 0."""
        if operation.name == "stablehlo.compare":
            return operands[0] != operands[1] and Least.FAR not in map(self.least.__getitem__, operands)
        if operation.name == "stablehlo.convert":
            return str(operation.result.type.element_type) == "i1"
        return not operation.name.startswith("stablehlo.reduce") or len(operation.results) > 1  # as in `argmax`

    def _shows_in_a_step(self, handle: Any) -> bool:
        """Every activation is a sum of products, and comparing those in float64 would slow all training down."""
        is_product = _name_of(_unmoved(handle)) in _PRODUCTS | op_names("sqrt")
        return self.least[handle] in (Least.GIVEN, Least.EXPONENTIAL) or is_product


def _has_a_short_range(handle: Any) -> bool:
    """Whether even its subnormal numbers are ordinary ones in float32."""
    return handle.type.element_type.width == 8 or isinstance(handle.type.element_type, ir.F16Type)


def _least_of_constant(values: np.ndarray | None) -> Least:
    if values is None or (np.abs(values[values != 0]).astype(np.float64) < _LOST).any():
        return Least.GIVEN
    return Least.FAR if values.all() else Least.ZERO


def _magnitudes(handle: Any, signed: bool = False) -> tuple[float, float]:
    """The least and the greatest element of a constant. NaN, which fails every comparison, for anything else."""
    values = constant_values(handle)
    if values is None or not values.size:
        return math.nan, math.nan
    values = values if signed else np.abs(values)
    return float(values.min()), float(values.max())


def _terms(product: Any) -> float:
    """Of one that gives few results, none count: it costs no more than reading its operands."""
    shapes = [each.type.shape for each in (*product.operands, product.result)]
    a, b, result = (math.prod(size if size >= 0 else math.inf for size in shape) for shape in shapes)
    return math.sqrt(a * b * result) if result > 1 else 0


def _folds_by(operation: Any, name: str) -> bool:
    return operation.regions[0].blocks[0].operations[0].name == f"stablehlo.{name}"


def _name_of(handle: Any) -> str:
    return source.name if (source := producer(handle)) else ""


def _unmoved(handle: Any) -> Any:
    while _name_of(handle).endswith(("reshape", "broadcast_in_dim", "transpose", "convert")):
        handle = producer(handle).operands[0]
    return handle


def _is_probability(handle: Any) -> bool:
    """An exponential, or one over a total."""
    if _name_of(handle := _unmoved(handle)) == "stablehlo.divide":
        handle = _unmoved(producer(handle).operands[0])
    return _name_of(handle) in _EXPONENTIALS


def _is_softmax_total(total: Any) -> bool:
    """`sum(exp(x - max(x)))` along one set of axes has a term that is 1."""
    if total.name != "stablehlo.reduce":
        return False
    terms, mask = _unmasked(total.operands[0], 0)
    if _name_of(terms) != "stablehlo.exponential":
        return False
    shifted = producer(terms).operands[0]
    if _name_of(shifted) != "stablehlo.subtract":
        return False
    x, peak = producer(shifted).operands
    return any(
        each.operands[0] == x
        and (mask is None or mask == _unmasked(x, -math.inf)[1])
        and _folds_by(each, "maximum")
        and each.attributes["dimensions"] == total.attributes["dimensions"]
        for each in _reductions_behind(peak)
    )


def _unmasked(handle: Any, fill: float) -> tuple[Any, Any]:
    """The tensor and the mask, if a value is one with this fill in its padding. Else itself, and None."""
    if _name_of(handle) == "stablehlo.select":
        mask, inside, outside = producer(handle).operands
        if _magnitudes(outside, signed=True) == (fill, fill):
            return inside, mask
    return handle, None


def _reductions_behind(handle: Any) -> Iterator[Any]:
    source = producer(_unmoved(handle))
    if source and source.name == "stablehlo.reduce":
        yield source
    elif source and source.name in ("stablehlo.select", "stablehlo.maximum"):  # against an infinite maximum
        for operand in _floats(source.operands):
            yield from _reductions_behind(operand)
