"""Lets XLA write a slice of a large tensor, such as a cache, without a copy of the whole. Shapes must be static."""

from typing import Any

from fxhlo.transforms import checks, editing, modules
from fxhlo.transforms.editing import made_by, producer, value
from fxhlo_maps import hlo
from fxhlo_maps.hlo import TensorType, Value
from fxhlo_maps.hlo.builder import Region, array_attribute, emit, emit_many, run_passes

_WRITE = "dynamic_update_slice"


def keep_in_place(module: Any) -> None:
    if not modules.operations_in(module.operation, f"stablehlo.{_WRITE}"):
        return
    editing.rewrite(module, {"dynamic_update_slice": _one_write})
    run_passes(module, "trivial-dce")
    with editing.editing(module) as builder:
        for result in modules.terminator(builder.main.regions[0]).operands if checks.has_status(module) else ():
            _choose_windows(result)
    run_passes(module, "trivial-dce")
    editing.rewrite(module, {"dynamic_update_slice": _as_scatter})


def _less_unit_axes(handle: Any) -> Any:
    """What was reshaped to this value, if that only added or dropped axes of size 1."""
    source = made_by(handle, "reshape")
    is_alike = source and len({tuple(n for n in x.type.shape if n != 1) for x in (handle, source.operands[0])}) == 1
    return _less_unit_axes(source.operands[0]) if is_alike else handle


def _one_write(outer: Any, x: Value, window: Value, *starts: Value) -> Value | None:
    """`x[a, :, b] = y` takes `x[a]` out, writes to that, and puts it back."""
    inner = made_by(_less_unit_axes(window.handle), _WRITE)
    if inner is None or not x.handle.type.has_static_shape or not inner.operands[1].type.has_static_shape:
        return None
    if not window.handle.type.has_static_shape or not _is_window(_less_unit_axes(inner.operands[0]), outer):
        return None
    taken, update, *offsets = map(value, inner.operands)
    long_axes = [axis for axis in zip(taken.shape, update.shape, offsets) if axis[0] != 1]
    shape, firsts = [], []
    for size, length, start in zip(x.shape, window.shape, starts):
        _, written, offset = long_axes.pop(0) if length != 1 else (1, 1, None)
        first = _clamped(start, size - length)
        shape.append(written)
        firsts.append(first if offset is None else first + _clamped(offset, length - written))
    return emit("dynamic_update_slice", [x, hlo.reshape(update, shape), *firsts], x.type)


def _clamped(start: Value, most: int) -> Value:
    """As the op itself does."""
    return hlo.minimum(hlo.maximum(start.to(hlo.INDEX), 0), most)


def _is_window(handle: Any, write: Any) -> bool:
    """Whether this value is what that write replaces."""
    x, window, *starts = write.operands
    source = made_by(handle, "slice", "dynamic_slice")
    if source is None or source.operands[0] != x or handle.type != window.type:
        return False
    if source.name == "stablehlo.slice":
        firsts, steps = (list(source.attributes[name]) for name in ("start_indices", "strides"))
        return set(steps) == {1} and list(map(_known, starts)) == firsts
    return list(map(_known, list(source.operands)[1:])) == list(map(_known, starts))


def _known(handle: Any) -> Any:
    return handle if (constant := editing.constant_values(handle)) is None else int(constant.item())


def _choose_windows(result: Any) -> None:
    """`select(ok, x with some windows written, x)`, which is how a failed check leaves state as it was.

    Each write then takes the new window or the old one. Only a call that fails can tell the difference, from its
    outputs, which count for nothing.
    """
    choice = made_by(result, "select")
    if choice is None:
        return
    ok, new, old = choice.operands
    if spread := made_by(ok, "broadcast_in_dim"):
        ok = spread.operands[0]
    writes, written = [], new
    while written != old and (write := made_by(written, _WRITE)):
        writes.append(write)
        written = write.operands[0]
    is_static = all(x.type.has_static_shape for write in writes for x in write.operands)
    if not (writes and written == old and is_static and _is_status_test(ok) and _hoisted(ok, writes)):
        return
    for write in writes:
        with editing.before(write):
            x, update, *starts = map(value, write.operands)
            kind = TensorType(update.shape, x.dtype)
            kept = emit("dynamic_slice", [x, *starts], kind, slice_sizes=array_attribute(update.shape))
            write.operands[1] = hlo.select(value(ok), update, kept).handle
    result.replace_all_uses_with(new)


def _is_status_test(ok: Any) -> bool:
    test = made_by(ok, "compare")
    if test is None or "EQ" not in str(test.attributes["comparison_direction"]) or ok.type.rank:
        return False
    status = list(modules.terminator(test.parent.regions[0]).operands)[-1]
    return test.operands[0] == status and _known(test.operands[1]) == 0


def _hoisted(handle: Any, writes: list[Any]) -> bool:
    """Moves all that this value needs in front of these writes, unless it needs one. The earliest comes last."""
    needed, pending = set(), [handle]
    while pending:
        source = producer(pending.pop())
        if source is not None and source not in needed:
            needed.add(source)
            pending += [operand for each in modules.operations_in(source) for operand in each.operands]
    if not needed.isdisjoint(writes):
        return False
    operations = [each.operation for each in writes[-1].parent.regions[0].blocks[0].operations]
    for operation in operations[operations.index(writes[-1]) :]:
        if operation in needed:
            operation.move_before(writes[-1])
    return True


def _as_scatter(write: Any, x: Value, window: Value, *starts: Value) -> Value | None:
    """Fusion repeats a write for each of its users, each time on a copy of the tensor. It leaves a scatter alone."""
    if len(list(write.result.uses)) < 2 or not _is_written_argument(write.result):
        return None
    if not (x.handle.type.has_static_shape and window.handle.type.has_static_shape):
        return None
    axes = [axis for axis in range(x.rank) if window.shape[axis] != x.shape[axis]]
    if not axes or 0 in window.shape or (x.dtype.is_floating_point and x.dtype.itemsize < 4):  # it widens those anyway
        return None
    corner = [hlo.reshape(_clamped(starts[axis], x.shape[axis] - window.shape[axis]), [1]) for axis in axes]
    numbers = (
        f"#stablehlo.scatter<update_window_dims = {[*range(x.rank)]}, "
        f"scatter_dims_to_operand_dims = {axes}, index_vector_dim = 0>"
    )
    body = Region([TensorType((), x.dtype)] * 2, lambda old, new: [new])
    operands = [x, hlo.concatenate(corner, 0), window]
    return emit_many("scatter", operands, [x.type], [body], scatter_dimension_numbers=numbers)[0]


def _is_written_argument(handle: Any) -> bool:
    while write := made_by(handle, _WRITE, "scatter"):
        handle = write.operands[0]
    return producer(handle) is None and handle.owner.owner.operation.name == "func.func"
