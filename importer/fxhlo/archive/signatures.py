"""The part of the manifest that says how to call the module: its signature, and the model's structure."""

from collections.abc import Mapping
from typing import Any

from fxhlo.archive import expressions, trees
from fxhlo.archive.trees import DTYPES
from fxhlo.lowering import Lowered
from fxhlo.lowering.weights import Weights
from fxhlo.signature import InputRules, Role, Signature, Slot, attributes
from fxhlo.signature.signature import updates_of
from fxhlo.transforms import modules
from fxhlo_maps.hlo import TensorType, dtype_name, sizes
from fxhlo_maps.hlo.builder import Guard


def encode(signature: Signature) -> dict[str, Any]:
    structure, rules = signature.structure, signature.input_rules
    return {
        "arguments": list(map(_encode_slot, signature.arguments)),
        "results": list(map(_encode_slot, signature.results)),
        "state": signature.state,
        "ranges": {name: list(span) for name, span in signature.ranges.items()},
        "guards": [
            {"condition": expressions.encode(each.condition), "reason": each.reason} for each in signature.guards
        ],
        "parameters": [{"name": name, "tree": trees.encode(tree)} for name, tree in structure.parameters.items()],
        "positional": structure.positional,
        "outputs": trees.encode(structure.outputs),
        "fixed_inputs": {name: trees.encode_value(value) for name, value in rules.fixed.items()},
        "fixed_outputs": {name: trees.encode_value(value) for name, value in signature.fixed_outputs.items()},
        "axis_orders": {name: list(order) for name, order in rules.axis_orders.items()},
        "offsets": dict(rules.offsets),
        "gaps": {name: list(gaps) for name, gaps in rules.gaps.items()},
    } | ({} if signature.bounds is None else {"bounds": dict(signature.bounds)})


def _encode_slot(slot: Slot) -> dict[str, Any]:
    fields = {
        "name": slot.name,
        "role": slot.role,
        "dtype": dtype_name(slot.dtype),
        "shape": list(map(expressions.encode, slot.sizes)),
        "replaces": slot.replaces,
        "number": expressions.encode(slot.number),
        "narrowed_from": slot.narrowed_from and dtype_name(slot.narrowed_from),
        "padded_shape": slot.padded_shape and list(slot.padded_shape),
    }
    return {key: value for key, value in fields.items() if value is not None}


def decode(manifest: Mapping[str, Any]) -> Signature:
    """Raises ValueError, LookupError or TypeError for a manifest that makes no sense."""
    arguments, results = (tuple(map(_decode_slot, manifest[side])) for side in ("arguments", "results"))
    structure = trees.SavedStructure(
        {_typed(str, each["name"]): trees.decode(each["tree"]) for each in manifest["parameters"]},
        _typed(int, manifest["positional"]),
        trees.decode(manifest["outputs"]),
    )
    rules = InputRules(
        {name: trees.decode_value(value) for name, value in manifest["fixed_inputs"].items()},
        {name: tuple(_typed(int, axis) for axis in order) for name, order in manifest["axis_orders"].items()},
        {name: _typed(int, offset) for name, offset in manifest["offsets"].items()},
        {name: tuple(_typed(int, gap) for gap in gaps) for name, gaps in manifest.get("gaps", {}).items()},
    )
    signature = Signature(
        arguments,
        results,
        updates_of(arguments, results, manifest["state"]),
        {name: (_bound(low), _bound(high)) for name, (low, high) in manifest["ranges"].items()},
        tuple(Guard(expressions.decode(each["condition"]), _typed(str, each["reason"])) for each in manifest["guards"]),
        structure,
        rules,
        {name: trees.decode_value(value) for name, value in manifest["fixed_outputs"].items()},
        {name: _typed(int, bound) for name, bound in manifest["bounds"].items()} if "bounds" in manifest else None,
    )
    _require(manifest["state"] == signature.state, "its state is not what its results update")
    return signature


def verify(lowered: Lowered) -> None:
    """That the signature is the module's and fits the weights. Raises as `decode` does."""
    _check_module(lowered.signature, lowered.template)
    _check_names(lowered.signature, lowered.weights)


def _decode_slot(data: Mapping[str, Any]) -> Slot:
    return Slot(
        _typed(str, data["name"]),
        Role(data["role"]),
        DTYPES[data["dtype"]],
        tuple(map(expressions.decode, data["shape"])),
        data.get("replaces"),
        expressions.decode(data["number"]) if "number" in data else None,
        DTYPES[data["narrowed_from"]] if "narrowed_from" in data else None,
        tuple(_typed(int, size) for size in data["padded_shape"]) if "padded_shape" in data else None,
    )


def _typed(kind: type, value: Any) -> Any:
    _require(type(value) is kind, f"expected {kind.__name__}, but got {str(value)[:60]}")
    return value


def _bound(value: Any) -> int | None:
    return None if value is None else _typed(int, value)


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise ValueError(problem)


def _check_module(signature: Signature, module: Any) -> None:
    main = modules.main_of(module).attributes
    kind = main["function_type"].value
    for slots, types, key in (
        (signature.arguments, kind.inputs, "arg_attrs"),
        (signature.results, kind.results, "res_attrs"),
    ):
        _require(len(slots) == len(types), "it does not list the arguments and results that the module has")
        for slot, actual, row in zip(slots, types, main[key] if slots else ()):
            _require(
                attributes.describes(row, slot), f"the module has {row[attributes.NAME].value} where it has {slot.name}"
            )
            # Fixing some sizes can leave the module and the signature knowing different amounts about a result.
            shape = slot.padded_shape or slot.sizes
            known = [size if isinstance(size, int) and n >= 0 else "?" for size, n in zip(shape, actual.shape)]
            theirs = [n if size != "?" else "?" for size, n in zip(known, actual.shape)]
            is_same = len(slot.sizes) == len(shape) == actual.rank and known == theirs
            is_same &= (slot.padded_shape is None) == (signature.bounds is None or sizes.is_static(slot.sizes))
            is_same &= f"tensor<{actual.element_type}>" == TensorType((), slot.dtype).mlir()
            _require(is_same, f"it has {slot}, but the module has {actual}")


def _check_names(signature: Signature, weights: Weights) -> None:
    structure, rules = signature.structure, signature.input_rules
    _require(signature.arguments[: len(signature.stored)] == signature.stored, "its weights do not come first")
    for slot in signature.stored:
        _require(slot.name in weights.tensors, f"no file holds {slot.name}")
        weight = weights.tensors[slot.name]
        _require((tuple(weight.shape), weight.dtype) == (slot.sizes, slot.dtype), f"the weight is not {slot}")
    _require(set(weights.holders.values()) <= weights.tensors.keys(), "its state_dict names a missing weight")

    given = {slot.name for slot in signature.inputs}
    _require(all(slot.number is not None for slot in signature.derived_sizes), "its parameters lack an input")
    _require(set(signature.input_names) == given | rules.fixed.keys(), "its parameters are not the module's inputs")
    _require(
        0 <= structure.positional <= len(structure.parameters), "it has more positional parameters than parameters"
    )
    _require({*rules.axis_orders, *rules.offsets, *rules.gaps} <= given, "it has a rule for an unknown input")
    outputs = {*signature.outputs, *signature.fixed_outputs}
    _require(set(structure.output_names()) == outputs, "its outputs are not the module's")

    known = {*signature.ranges, *map(str, signature.measured.values())}
    used = [size for slot in signature.arguments for size in (*slot.sizes, slot.number)]
    unknown = {
        symbol.name for symbol in sizes.symbols_in(*used, *(each.condition for each in signature.guards))
    } - known
    _require(not unknown, f"it uses the unknown size {min(unknown, default='')}")
