"""The signature as the module shows it: in the attributes of the arguments and the results of `@main`."""

from typing import Any

from fxhlo.signature.signature import Signature
from fxhlo.signature.slots import WEIGHTS, Role, Slot

NAME, ROLE, SHAPE, REPLACES = "fxhlo.name", "fxhlo.role", "fxhlo.shape", "fxhlo.replaces"
ALIAS = "tf.aliasing_output"  # lets XLA update an argument in place


def of_slot(slot: Slot) -> dict[str, Any]:
    given = {NAME: slot.name, ROLE: slot.role.value, SHAPE: slot.shape_label, REPLACES: slot.replaces}
    return {key: value for key, value in given.items() if value is not None}


def of_arguments(signature: Signature) -> list[dict[str, Any]]:
    aliases = {signature.updates[index]: {ALIAS: index} for index in signature.state.values()}
    return [of_slot(slot) | aliases.get(position, {}) for position, slot in enumerate(signature.arguments)]


def read(main: Any, side: str) -> list[Any]:
    """MLIR's dict for each argument, for "arg_attrs", or for each result, for "res_attrs"."""
    return list(main.attributes[side]) if side in main.attributes else []


def is_weight(row: Any) -> bool:
    return ROLE in row and row[ROLE].value in WEIGHTS


def is_size(row: Any) -> bool:
    return ROLE in row and row[ROLE].value == Role.SIZE


def describes(row: Any, slot: Slot) -> bool:
    said = [row[key].value if key in row else None for key in (NAME, ROLE, REPLACES)]
    return said == [slot.name, slot.role, slot.replaces]
