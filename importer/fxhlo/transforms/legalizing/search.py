"""Finds, for each op that a set lacks, a rewrite whose own ops are in the set or can be rewritten in turn."""

from collections.abc import Hashable, Iterator
from typing import Any

from jax.extend.mlir import ir

from fxhlo.transforms import editing, large_constants
from fxhlo.transforms.editing import Rewrite
from fxhlo.transforms.folding import arrays
from fxhlo.transforms.folding.evaluation import WORK, known
from fxhlo.transforms.legalizing.dtypes import dtypes_of, in_other_dtypes
from fxhlo.transforms.legalizing.pairs import PARTS
from fxhlo.transforms.legalizing.reductions import mirrored
from fxhlo.transforms.legalizing.table import FORMULAS, REWRITES
from fxhlo.transforms.modules import operations_in
from fxhlo_maps import hlo
from fxhlo_maps.hlo import Value
from fxhlo_maps.hlo.builder import Scope, current
from fxhlo_maps.hlo.calls import remove_unused
from fxhlo_maps.targets import OpSet

Lacking = list[str]  # for each rewrite that was tried, the op that it needs and cannot have


def name_of(operation: Any) -> str:
    """As it is once the module is dumped."""
    name = operation.name.removeprefix("stablehlo.")
    return "constant" if name == "custom_call" and large_constants.name_of(operation) else name


def is_in(ops: OpSet, operation: Any) -> bool:
    name = name_of(operation)
    if name not in ops:
        return name == "return" or name.startswith(("func.", "builtin."))
    return len(ops[name]) == len(hlo.DTYPES) or ops.has(name, *dtypes_of(operation, name))


def outside(ops: OpSet, module: Any) -> list[Any]:
    return [each for each in operations_in(module.operation) if not is_in(ops, each)]


def _is_complex(operation: Any) -> bool:
    return any(dtype.is_complex for dtype in dtypes_of(operation, name_of(operation)))


class Search:
    def __init__(self, module: Any, ops: OpSet, is_dynamic: bool) -> None:
        self.ops, self.is_dynamic = ops, is_dynamic
        # If complex numbers can be neither put together nor taken apart, none may remain.
        self.needs_pairs = not all(name in ops for name in PARTS) and any(map(_is_complex, outside(ops, module)))
        self.lacking: dict[str, Lacking] = {}  # by the name of an op that stays
        self._goals: list[Hashable] = []
        self._failed: dict[Hashable, Lacking] = {}

    def visit(self, holder: Any) -> None:
        """Rewrites what it can."""
        for operation in _children(holder):
            if self._is_legal(operation):
                is_least = operation.name == "stablehlo.reduce" and editing.folds_by(operation, "minimum")
                if not is_least or "minimum" in self.ops or self._try(mirrored, operation) is not None:
                    self.visit(operation)
            elif (lacking := self._rewrite(operation)) is not None:
                self.lacking.setdefault(name_of(operation), []).extend(lacking)
                self.visit(operation)

    def _is_legal(self, operation: Any) -> bool:
        name = name_of(operation)
        if self.needs_pairs and (name in REWRITES or name in PARTS) and _is_complex(operation):
            return name in PARTS
        return is_in(self.ops, operation)

    def _obstacle(self, holder: Any) -> str | None:
        """Rewrites the ops inside, up to the first that cannot be."""
        for operation in _children(holder):
            if self._is_legal(operation):
                if operation.regions and (name := self._obstacle(operation)):
                    return name
            elif self._rewrite(operation) is not None:
                name = name_of(operation)
                lacking = [dtype for dtype in dtypes_of(operation, name) if not self.ops.has(name, dtype)]
                return f"{name} for {hlo.dtype_name(lacking[0])}" if name in self.ops and lacking else name
        return None

    def _rewrite(self, operation: Any) -> Lacking | None:
        """None if it is done."""
        name, handles = name_of(operation), [*operation.operands, *operation.results]
        if not all(editing.has_dtype(each.type) for each in handles) or self._is_about_sizes(operation):
            return []
        fixed = tuple(known(each) is not None for each in operation.operands)
        goal = name, dtypes_of(operation, name), all(fixed)
        case = goal, fixed, *(each.type for each in handles), *_settings(operation)
        if goal in self._goals or case in self._failed:
            return self._failed.get(case, [])
        self._goals.append(goal)
        failed, lacking = dict(self._failed), []
        for function in self._candidates(operation, name, all(fixed)):
            if (obstacle := self._try(function, operation)) is None:
                self._failed = failed  # what failed since may have done so only because this goal was open
                self._goals.pop()
                return None
            lacking += [obstacle] if obstacle else []
        self._goals.pop()
        self._failed[case] = lacking
        return lacking

    def _is_about_sizes(self, operation: Any) -> bool:
        """Such arithmetic must stay as refinement can fold it."""
        if not self.is_dynamic or len(operation.results) != 1 or operation.result.type.rank > 1:
            return False
        return not editing.depends_on_data(operation.result) and known(operation.result) is None

    def _candidates(self, operation: Any, name: str, is_fixed: bool) -> Iterator[Rewrite]:
        dtypes = sorted(dtypes_of(operation, name), key=lambda dtype: not dtype.is_complex)
        is_static = all(each.type.has_static_shape for each in (*operation.operands, *operation.results))
        if large_constants.name_of(operation):
            return
        if is_static and operation.results and all(0 in each.type.shape for each in operation.results):
            yield lambda operation, *_: [hlo.full_like(editing.value(each), 0) for each in operation.results]
        if is_static and is_fixed and name != "constant":
            yield from (_stored_small, _stored_whole)
        yield from in_other_dtypes(operation, name, self.ops)
        for accepted, function in REWRITES.get(name, ()):
            if (not dtypes or dtypes[0] in accepted) and (is_static or function in FORMULAS):
                yield function

    def _try(self, function: Rewrite, operation: Any) -> str | None:
        """In a block of its own, which is thrown away if it fails. Gives the obstacle, or "" if it declines."""
        scratch = ir.Operation.create("stablehlo.case", regions=1, ip=ir.InsertionPoint(operation))
        block, builder = scratch.regions[0].blocks.append(), current()
        builder.location = operation.location
        with builder.inside(Scope(None, ir.InsertionPoint(block))):
            given = function(operation, *map(editing.value, operation.operands))
        handles = [each.handle for each in ([given] if isinstance(given, Value) else given or ())]
        obstacle: str | None = ""
        if given is not None and [each.type for each in handles] == [each.type for each in operation.results]:
            ir.Operation.create("stablehlo.return", operands=handles, ip=ir.InsertionPoint(block))
            remove_unused(block)
            obstacle = self._obstacle(scratch)
        if obstacle is None:
            editing.replace(operation, editing.move_body(scratch.regions[0], [], scratch))
        scratch.erase()
        return obstacle


def _children(holder: Any) -> list[Any]:
    return [each.operation for region in holder.regions for each in region.blocks[0].operations]


def _settings(operation: Any) -> list[Any]:
    """All else that a rewrite may go by: attributes, bodies and the constants among the operands."""
    others = [each for each in operations_in(operation) if each.name != "stablehlo.constant"]
    sources = [*filter(None, map(editing.producer, operation.operands)), *operations_in(operation)]
    settings = [(each.name, *(each.attributes[key] for key in each.attributes)) for each in others]
    return [*settings, *map(arrays.elements_of, sources)]


def _stored_small(operation: Any, *operands: Value) -> Value | None:
    array = known(operation.results[0]) if len(operation.results) == 1 else None
    return None if array is None or arrays.compact(array).size > WORK else arrays.broadcast_constant(array)


def _stored_whole(operation: Any, *operands: Value) -> Value | None:
    array = known(operation.results[0]) if len(operation.results) == 1 else None
    is_small = array is not None and (array.size <= WORK or arrays.compact(array).size == 1)
    return arrays.constant(array) if is_small else None  # type: ignore[arg-type]
