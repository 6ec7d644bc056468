"""What becomes of the marks that `hlo.check` leaves: nothing, or a last result that says which failed first.

That status is 0, or the number of a message. Branches and loops pass it on as one more result.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from jax.extend.mlir import ir

from fxhlo.lowering import Lowered
from fxhlo.signature import attributes
from fxhlo.signature.signature import STATUS
from fxhlo.transforms import editing, modules
from fxhlo.transforms.editing import before, value
from fxhlo.transforms.modules import operations_in, retype, terminator
from fxhlo_maps import hlo
from fxhlo_maps.hlo import Value
from fxhlo_maps.hlo.builder import current, run_passes, string_attribute
from fxhlo_maps.hlo.calls import remove_unused_composites
from fxhlo_maps.hlo.checks import CHECK

_MESSAGES = "fxhlo.checks"  # the attribute of the status that says what each number means, from 1 on
_COSTLY = editing.op_names("dot_general convolution cholesky triangular_solve fft while")


def with_checks(lowered: Lowered, in_signature: bool) -> Lowered:
    """The status becomes a result of the module itself, or else of a second one."""
    module, signature = lowered.template, lowered.signature
    if in_signature:
        add_status(module, signature.updates)
        return replace(lowered, signature=signature.with_status())
    if marks := _marks_in(module.operation):
        lowered = replace(lowered, checks=for_runtime(module, signature.updates))
        for mark in marks:
            mark.erase()
        _clean_up(module)
    return lowered


def add_status(module: Any, updates: Mapping[int, int]) -> None:
    """`updates` maps results to the arguments that they replace. After a failure they give those back unchanged."""
    with editing.editing(module) as builder:
        for loop in operations_in(module.operation, "stablehlo.while"):
            _move_marks_out_of_test(loop)
        block, end, messages = builder.top.block, terminator(builder.main.regions[0]), dict[str, int]()
        with before(block.operations[0]):
            passed = hlo.as_value(0, torch.int32)
        status = _thread(block, passed, messages)
        with before(end):
            for result, argument in updates.items() if messages else ():
                new, old = value(end.operands[result]), value(block.arguments[argument])
                end.operands[result] = hlo.select(status == 0, new, old).handle
        _also_give(builder.main.regions[0], status)
        labels = {name: string_attribute(text) for name, text in attributes.of_slot(STATUS).items()}
        labels[_MESSAGES] = ir.ArrayAttr.get(list(map(string_attribute, messages)))
        rows = [*attributes.read(builder.main, "res_attrs"), ir.DictAttr.get(labels)]
        builder.main.attributes["res_attrs"] = ir.ArrayAttr.get(rows)
        retype(builder.main)
    editing.rewrite(module, {"divide": safe_division, "remainder": safe_division} if messages else {})
    _clean_up(module)


def for_runtime(marked: Any, updates: Mapping[int, int]) -> Any:
    """The module by which our own calls are checked.

    If the status takes little work, as for token ids and positions, the module gives nothing else, and runs first.
    Then no update has to wait for it, and a cache is still written in place. Otherwise it gives all results too.
    """
    whole = modules.clone(marked)
    add_status(whole, updates)
    if any(map(attributes.is_size, attributes.read(modules.main_of(whole), "res_attrs"))):
        return whole  # once it is bounded, it measures its own sizes
    alone = modules.clone(whole)
    modules.keep_result(alone, -1)
    return alone if _COSTLY.isdisjoint(modules.op_counts(alone)) else whole


def gives_all(checking: Any) -> bool:
    return len(modules.result_types(checking)) > 1


def fits(checking: Any, module: Any) -> bool:
    """Whether this could be what `for_runtime` made of that module."""
    ours, theirs = (modules.main_of(each).attributes["function_type"].value for each in (checking, module))
    counts = (1, len(theirs.results) + 1)
    is_alike = list(map(str, ours.inputs)) == list(map(str, theirs.inputs)) and len(ours.results) in counts
    return is_alike and has_status(checking)


def has_status(module: Any) -> bool:
    return any(_MESSAGES in row for row in attributes.read(modules.main_of(module), "res_attrs")[-1:])


def messages_of(module: Any) -> Sequence[str]:
    *_, labels = modules.main_of(module).attributes["res_attrs"]
    return [message.value for message in labels[_MESSAGES]]


def safe_division(division: Any, x: Value, y: Value) -> list[Value] | None:
    """A processor traps on an integer division by zero, and on the least integer over -1."""
    known = editing.constant_values(y.handle)
    if not hlo.is_integer(x.dtype) or (known is not None and (known > 0).all()):
        return None
    if not (x.rank or editing.depends_on_data(division.result)):
        return None  # arithmetic on sizes must stay as refinement can fold it
    traps = (y == 0) | (y == -1) & (x == torch.iinfo(x.dtype).min) if x.dtype.is_signed else y == 0
    return editing.copy_of(division, [x, hlo.select(traps, 1, y)])


def _marks_in(operation: Any) -> list[Any]:
    calls = operations_in(operation, "stablehlo.custom_call")
    return [call for call in calls if call.attributes["call_target_name"].value == CHECK]


def _clean_up(module: Any) -> None:
    remove_unused_composites(module)
    run_passes(module, "trivial-dce")


def _thread(block: Any, status: Value, messages: dict[str, int]) -> Value:
    """The status at the end of a block that starts with this one."""
    for operation in [each.operation for each in block.operations]:
        name = operation.name
        if name == "stablehlo.custom_call" and _marks_in(operation):
            number = messages.setdefault(operation.attributes["backend_config"]["message"].value, len(messages) + 1)
            with before(operation):
                status = hlo.select(value(operation.operands[0]) | (status != 0), status, number)
            operation.erase()
        elif name == "stablehlo.if" and _marks_in(operation):
            for branch in operation.regions:
                _also_give(branch, _thread(branch.blocks[0], status, messages))
            status = _with_one_more_result(operation, [], status)
        elif name == "stablehlo.while" and _marks_in(operation):
            test, body = (
                value(region.blocks[0].add_argument(status.handle.type, operation.location))
                for region in operation.regions
            )
            _stop_after_failure(operation, test)
            _also_give(operation.regions[1], _thread(operation.regions[1].blocks[0], body, messages))
            status = _with_one_more_result(operation, [status.handle], status)
        elif name == "stablehlo.while" and messages:
            _stop_after_failure(operation, status)
    return status


def _stop_after_failure(loop: Any, status: Value) -> None:
    """On wrong data, a loop might never end."""
    end = terminator(loop.regions[0])
    with before(end):
        end.operands[0] = (value(end.operands[0]) & (status == 0)).handle


def _move_marks_out_of_test(loop: Any) -> None:
    """A loop's test can hand out no status. So a copy makes its checks before the loop, and another after each step."""
    marks = [mark for each in loop.regions[0].blocks[0].operations for mark in _marks_in(each.operation)]
    for place in (loop, terminator(loop.regions[1])) if marks else ():
        copy = loop.clone(ir.InsertionPoint(loop)).operation
        editing.move_body(copy.regions[0], place.operands, place)
        copy.erase()
    for mark in marks:
        mark.erase()


def _also_give(region: Any, status: Value) -> None:
    end = terminator(region)
    ir.Operation.create(end.name, operands=[*end.operands, status.handle], loc=end.location, ip=ir.InsertionPoint(end))
    end.erase()


def _with_one_more_result(operation: Any, more_operands: Sequence[Any], like: Value) -> Value:
    types = [*(result.type for result in operation.results), current().type(like.type)]
    operands, place = [*operation.operands, *more_operands], ir.InsertionPoint(operation)
    new = ir.Operation.create(operation.name, types, operands, regions=2, loc=operation.location, ip=place)
    for old, region in zip(operation.regions, new.regions):
        old.blocks[0].append_to(region)
    *results, status = new.results
    editing.replace(operation, results)
    return value(status)
