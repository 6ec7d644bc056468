"""The last steps before a module is dumped: folding, and writing it in the consumer's ops."""

from dataclasses import replace
from typing import Any

from jax.extend.mlir import ir

from fxhlo.lowering import Lowered
from fxhlo.signature import attributes
from fxhlo.transforms import checks, modules
from fxhlo.transforms.folding import fold
from fxhlo.transforms.legalizing import MissingOpsError, legalize


def finished(lowered: Lowered) -> Lowered:
    """For a module that was just made from another, as by fixing or bounding its sizes. Edits it."""
    fold(lowered.template)
    return legalized(lowered)


def folded(lowered: Lowered, into_weights: bool = False) -> Lowered:
    """Edits the modules. With `into_weights`, batch norm is folded too."""
    weights = lowered.weights
    for module in (lowered.template, *[lowered.checks] * _checks_give_all(lowered)):
        weights = weights.updated(fold(module, weights.tensors, into_weights))
    return replace(lowered, weights=weights)


def legalized(lowered: Lowered) -> Lowered:
    """Edits a static module, or refuses it. A dynamic one is refused only if somebody wants to see it."""
    if lowered.ops is None:
        return lowered
    # So that our own calls run the module that the consumer gets. `bounded` still needs the sizes that they measure.
    if _checks_give_all(lowered) and not (lowered.signature.is_dynamic and lowered.signature.measured):
        modules.keep_result(lowered.checks, -1)
    if not lowered.signature.is_dynamic:
        legalize(lowered.template, lowered.ops)
        return replace(lowered, refusal=None)
    try:
        legalize(module := modules.clone(lowered.template), lowered.ops, is_dynamic=True)
    except MissingOpsError as error:
        return replace(lowered, refusal=error)
    return replace(lowered, template=module, refusal=None)


def for_one_call(lowered: Lowered, module: Any) -> Any:
    """Edits a copy of the module whose sizes are fixed, as `specialize` would."""
    if lowered.ops is not None and lowered.signature.is_dynamic:
        fold(module)
        legalize(module, lowered.ops)
    return module


def _checks_give_all(lowered: Lowered) -> bool:
    return lowered.checks is not None and checks.gives_all(lowered.checks)


def without_unread_weights(lowered: Lowered) -> Lowered:
    """Edits the modules. The program still holds those weights, but `@main` no longer takes them."""
    mains = [modules.main_of(module) for module in (lowered.template, lowered.checks) if module is not None]
    signature, arguments = lowered.signature, [[*main.regions[0].blocks[0].arguments] for main in mains]
    unread = {
        at: slot.name
        for at, slot in enumerate(signature.stored)
        if slot.is_weight and slot.name not in signature.state and not any([*each[at].uses] for each in arguments)
    }
    if not unread:
        return lowered
    kept = [at for at in range(len(signature.arguments)) if at not in unread]
    for main in mains:
        with main.context, ir.Location.unknown():
            rows = attributes.read(main, "arg_attrs")
            main.attributes["arg_attrs"] = ir.ArrayAttr.get([rows[at] for at in kept])
            for at in reversed(unread):
                main.regions[0].blocks[0].erase_argument(at)
            modules.retype(main)
    updates = {result: kept.index(at) for result, at in signature.updates.items()}
    signature = replace(signature, arguments=tuple(signature.arguments[at] for at in kept), updates=updates)
    weights, own = lowered.weights, lowered.weights.origins.tensors  # which the target has not narrowed
    weights = weights.updated({name: own[name].detach() for name in unread.values() if name in own})
    return replace(lowered, signature=signature, weights=replace(weights, unread=frozenset(unread.values())))
