"""Puts the padded form of each op that has a dynamic shape in front of it, and then removes those ops."""

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from jax.extend.mlir import ir

from fxhlo.lowering.diagnostics import source_of
from fxhlo.transforms.bounding import mixes, moves
from fxhlo.transforms.bounding.padded import Axis, Padded, static_axis
from fxhlo.transforms.bounding.tensors import Tensors, retyped, set_operands
from fxhlo.transforms.modules import terminator
from fxhlo_maps.errors import InputError, UnsupportedError
from fxhlo_maps.hlo.builder import current
from fxhlo_maps.numerics.matrices import ALGORITHM

_FORMS: Mapping[str, Any] = moves.FORMS | mixes.FORMS


class Walk:
    """`watchers` has a function to call as soon as each of some values has its padded form."""

    def __init__(self, tensors: Tensors, watchers: Mapping[Any, Callable[[], None]]) -> None:
        self._tensors, self._watchers = tensors, watchers
        self._replaced: list[Any] = []

    def block(self, block: Any) -> None:
        """All but its terminator."""
        for op in [each.operation for each in block.operations][:-1]:
            if op.name == "stablehlo.if":
                self._branches(op)
            elif op.name == "stablehlo.while":
                self._loop(op)
            elif self._is_dynamic(op):
                with at(op):
                    self._replace(op)
            for result in op.results if self._watchers else ():
                if result in self._watchers:
                    self._watchers[result]()

    def finish(self) -> None:
        """Until now the old ops had to stay as they were, since sizes are read from them."""
        for op, results in reversed(self._replaced):  # a padded form may be the result of an earlier old op
            for old, new in zip(op.results, results, strict=True):
                old.replace_all_uses_with(new.value.handle)
        for op, _ in self._replaced:
            op.erase()

    def _is_dynamic(self, op: Any) -> bool:
        """A crop can have dynamic amounts between two static shapes."""
        has_padding = any(x in self._tensors.padded for x in op.operands) or not all(map(_is_static, op.results))
        return has_padding or op.name == "stablehlo.dynamic_pad"

    def _replace(self, op: Any) -> None:
        try:
            form = _FORMS.get(op.name.removeprefix("stablehlo."))
            if form is None:
                raise UnsupportedError("what it does with each element is not known")
            results = form(self._tensors, op, *map(self._tensors.__getitem__, op.operands))
        except UnsupportedError as error:
            name = op.attributes["call_target_name"].value if "call_target_name" in op.attributes else op.name
            raise UnsupportedError(f"{name} has no padded form: {error}{source_of(op.location)}") from error
        except InputError as error:
            raise InputError(f"{error}{source_of(op.location)}") from None
        results = [
            _as_typed(x, old) for x, old in zip([results] if isinstance(results, Padded) else results, op.results)
        ]
        self._tensors.padded.update((old, x) for old, x in zip(op.results, results) if not _is_static(old))
        self._replaced.append((op, results))

    def _region(self, region: Any, axes: Sequence[Sequence[Axis]] | None) -> list[Sequence[Axis]]:
        """Gives the axes of its results, which are made to be these if there are some."""
        outer, end = current().scope, terminator(region)
        with current().inside(replace(outer, made=outer.made.new_child())):
            self.block(region.blocks[0])
            with at(end):
                results = [self._tensors[operand] for operand in end.operands]
                results = results if axes is None else [x.like(wanted) for x, wanted in zip(results, axes)]
        set_operands(end, results)
        return [x.axes for x in results]

    def _branches(self, op: Any) -> None:
        axes = self._region(op.regions[0], None)
        self._region(op.regions[1], axes)
        self._retype(op.results, axes)

    def _loop(self, op: Any) -> None:
        start = [self._tensors[operand] for operand in op.operands]
        axes = [x.axes for x in start]
        set_operands(op, start)
        if ALGORITHM in op.attributes and not all(map(_is_static, op.results)):  # a kernel would read the padding
            del op.attributes[ALGORITHM]
        for region, results in zip(op.regions, (None, axes)):
            self._retype(region.blocks[0].arguments, axes)
            self._region(region, results)
        self._retype(op.results, axes)

    def _retype(self, handles: Sequence[Any], axes: Sequence[Sequence[Axis]]) -> None:
        for handle, wanted in zip(handles, axes, strict=True):
            if not _is_static(handle):
                self._tensors.padded[handle] = retyped(handle, wanted)


def at(op: Any, afresh: bool = False) -> Any:
    """Like `editing.before`, but the sizes stay defined. Unless `afresh`, ops that were made earlier serve again."""
    builder = current()
    builder.location = op.location
    made = ChainMap() if afresh else builder.scope.made
    return builder.inside(replace(builder.scope, end=ir.InsertionPoint(op), made=made))


def _is_static(handle: Any) -> bool:
    return handle.type.has_static_shape


def _as_typed(x: Padded, old: Any) -> Padded:
    """A type may know a size to be static where its formula does not."""
    return x.like([axis if size < 0 else static_axis(size) for axis, size in zip(x.axes, old.type.shape, strict=True)])
