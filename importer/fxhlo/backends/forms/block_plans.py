"""Finds the ops that make, change and fold one large matrix, and the masks that leave its last columns idle."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from fxhlo.backends.forms.block_axes import Roles, axis_of, spread
from fxhlo.transforms import editing
from fxhlo.transforms.editing import producer
from fxhlo.transforms.elementwise import ELEMENTWISE

_FEWEST_ELEMENTS = 2**23
_LEAST_GROWTH = 8  # over the operands, which a product of activations and weights does not reach
_FOLDS = editing.op_names("dot_general reduce")
_MOVES = editing.op_names("reshape transpose convert")


def elements(handle: Any) -> float:
    return math.prod(handle.type.shape) if handle.type.has_static_shape else 0


def is_large_product(op: Any) -> bool:
    if op.name != "stablehlo.dot_general" or op.result.type.rank < 2 or min(op.result.type.shape[-2:]) < 2:
        return False
    return elements(op.result) >= max(_FEWEST_ELEMENTS, _LEAST_GROWTH * max(map(elements, op.operands)))


class Plan:
    """The folds of one large product that a single loop over its rows can compute."""

    def __init__(self, product: Any) -> None:
        rank, self._size = product.result.type.rank, elements(product.result)
        self.rows, self.columns = product.result.type.shape[-2:]
        self.matrices: dict[Any, Roles] = {product.result: frozenset({(rank - 2, "row"), (rank - 1, "column")})}
        self.folds: dict[Any, list[Roles]] = {}  # with the roles in their operands and their result
        self.dependent: dict[Any, None] = {}  # the ops that need a fold's result, in order
        self._candidates: dict[Any, list[Roles]] = {}
        self._cuttable: dict[tuple[Any, Roles], bool] = {}
        if self._follow(product) and self._candidates:
            self._choose(product)

    def _follow(self, product: Any) -> bool:
        """False if the matrix is needed whole, so that blocks would save nothing."""
        pending = [product.result]
        while pending:
            for use in (handle := pending.pop()).uses:
                op = use.owner.operation
                roles = spread(op, use.operand_number, self.matrices[handle]) if op.block == product.block else None
                if roles is None:
                    return False
                if op.name in _FOLDS and elements(op.result) < self._size:
                    if self._candidates.setdefault(op, roles) != roles:
                        return False
                elif op.name in _FOLDS or len(roles[-1]) != 2 or self.matrices.get(op.result, roles[-1]) != roles[-1]:
                    return False
                elif op.result not in self.matrices:
                    self.matrices[op.result] = roles[-1]
                    pending.append(op.result)
        for handle, roles_of_matrix in self.matrices.items():
            self.rows = math.gcd(self.rows, handle.type.shape[axis_of(roles_of_matrix, "row")])
        return all(
            handle.type.shape[axis_of(roles, "column")] == self.columns for handle, roles in self.matrices.items()
        )

    def _choose(self, product: Any) -> None:
        """A fold that needs another's whole result, as a gradient needs the loss, is left for a later loop."""
        waiting = set(self._candidates)
        for op in (each.operation for each in product.block.operations):
            roles = self._candidates.get(op)
            if roles and self._accumulates_well(op, roles) and all(map(self._can_cut, op.operands, roles)):
                self.folds[op] = roles
            elif self.folds and any(map(self.is_dependent, _used_in(op))):
                self.dependent[op] = None
            waiting.discard(op)
            if not waiting:
                break

    @staticmethod
    def _accumulates_well(op: Any, roles: list[Roles]) -> bool:
        if axis_of(roles[-1], "row") is not None:
            return True
        dtype = editing.dtype_of(op.result)
        return dtype.itemsize >= 4 and (op.name == "stablehlo.dot_general" or editing.folds_by(op, "add"))

    def is_dependent(self, handle: Any) -> bool:
        return (source := producer(handle)) is not None and (source in self.folds or source in self.dependent)

    def recipe(self, handle: Any, roles: Roles) -> list[Roles] | None:
        """The roles in the operands that a block of this value is made from. None if it is sliced from the whole."""
        source = producer(handle)
        if source in self.folds:
            return self.folds[source][:-1] if self.folds[source][-1] == roles else None
        is_large = elements(handle) >= self.rows * self.columns and len(roles) == 2
        if source is None or not roles or not (is_large or self.is_dependent(handle)):
            return None
        if source.name in _FOLDS and not is_large_product(source):
            return None
        found = spread(source, len(source.operands), roles)
        extents = {"row": self.rows, "column": self.columns}
        shapes = [x.type.shape for x in source.operands]
        if found is None or any(
            shape[axis] % extents[role] or (role == "column" and shape[axis] != self.columns)
            for shape, each in zip(shapes, found)
            for axis, role in each
        ):
            return None
        return found[:-1]

    def _can_cut(self, handle: Any, roles: Roles) -> bool:
        """Whether a block of the value can be had inside the loop."""
        if not self.is_dependent(handle):
            return True
        if (handle, roles) not in self._cuttable:
            recipe = self.recipe(handle, roles) if axis_of(roles, "row") is not None else None
            is_ready = producer(handle) in self.folds
            self._cuttable[handle, roles] = recipe is not None and (
                is_ready or all(map(self._can_cut, producer(handle).operands, recipe))
            )
        return self._cuttable[handle, roles]

    def masks(self) -> Iterator[tuple[Any, Roles, bool]]:
        """Each mask where no fold needs what it hides, with its roles and the truth value that keeps an element."""
        for handle, roles in self.matrices.items():
            select = producer(handle)
            if select.name != "stablehlo.select" or select.operands[0] in self.matrices:
                continue
            mask, *sides = select.operands
            kept = [side for side, other in zip((True, False), sides[::-1]) if _number(other) == -math.inf]
            if kept and mask.type.rank and not self.is_dependent(mask):
                hidden = {handle: -math.inf}
                if all(self._hidden(x, hidden) == identity_of(op) for op in self.folds for x in self._folded(op)):
                    yield mask, roles, kept[0]

    def _folded(self, op: Any) -> list[Any]:
        return [x for x in op.operands if x in self.matrices]

    def _hidden(self, handle: Any, known: dict[Any, float]) -> float:
        """What a value holds where the mask hides the matrix, if all else is finite. NaN if that is not one number."""
        if handle not in known:
            known[handle] = _number(handle)
            if handle in self.matrices and (op := producer(handle)).name in ELEMENTWISE | _MOVES:
                known[handle] = _result_of(
                    op.name.removeprefix("stablehlo."), [self._hidden(x, known) for x in op.operands]
                )
        return known[handle]


def _result_of(name: str, given: list[float]) -> float:
    first = given[0]
    if f"stablehlo.{name}" in _MOVES or (name == "negate" and first == 0):
        return first
    if name == "select":
        return given[2] if given[1] == given[2] else math.nan
    if name == "exponential" and first == -math.inf:
        return 0.0
    if (name == "add" and -math.inf in given and math.inf not in given) or (name == "subtract" and first == -math.inf):
        return -math.inf
    return 0.0 if (name == "multiply" and 0 in given) or (name == "divide" and first == 0) else math.nan


def _number(handle: Any) -> float:
    values = editing.constant_values(handle)
    return float(values.ravel()[0]) if values is not None and np.unique(values).size == 1 else math.nan


def identity_of(fold: Any) -> float:
    return 0.0 if fold.name == "stablehlo.dot_general" else _number(fold.operands[1])


def _used_in(op: Any) -> Iterator[Any]:
    yield from op.operands
    for region in op.regions:
        for inner in region.blocks[0].operations:
            yield from _used_in(inner)
