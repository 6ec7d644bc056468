"""The C++ objects in which `torch.ao`'s quantised modules keep their weights."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

_WRAPPERS = ("_packed_params", "_packed_weight", "param")  # the steps of a path that name no layer


class Unpacked(NamedTuple):
    weight: Tensor  # quantised, or else float16 values
    bias: Tensor | None
    settings: dict[str, Any]  # a convolution's keywords, or the bits of a table's entries


def packed_objects(model: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    for path, module in model.named_modules():
        for key, value in vars(module).items() if not isinstance(module, torch.jit.ScriptModule) else ():
            if type(value) is torch.ScriptObject:
                steps = (step for step in (*path.split("."), key) if step and step not in _WRAPPERS)
                yield ".".join(step.removeprefix("_packed_weight_").lstrip("_") for step in steps), value


def unpacked(packed: Any) -> dict[str, Unpacked]:
    """Its layers by name. A recurrent cell has two, and an object that is not `torch.ao`'s has none."""
    kind = packed._type().name()
    if kind == "LinearPackedParamsBase":
        weight, bias = packed.__getstate__()[0]
        return {"": Unpacked(weight, bias, {})}
    if kind == "CellParamsBase":
        _, _, _, flags, layers = packed.__getstate__()[0]
        return {
            name: unpacked(each)[""]._replace(settings={"reduce_range": any(flags)})
            for name, each in zip(("ih", "hh"), layers)
        }
    if kind == "EmbeddingPackedParamsBase":
        return {"": Unpacked(torch.ops.quantized.embedding_bag_unpack(packed), None, {"bits": packed.bit_rate()})}
    if kind in ("Conv2dPackedParamsBase", "Conv3dPackedParamsBase"):
        names = ("stride", "padding", "dilation", "groups", *["output_padding"] * packed.transpose())
        weight, bias = packed.unpack()
        return {"": Unpacked(weight, bias, {name: getattr(packed, name)() for name in names})}
    return {}
