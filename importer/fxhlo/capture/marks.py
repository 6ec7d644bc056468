"""`StableHLOCompositeBuilder`: marks a region of a model by hand, with two ops that stay in the captured graph."""

import json
from collections.abc import Mapping
from typing import Any

import torch

from fxhlo.adapters.torch_internals import untraced


def _define(name: str) -> Any:
    def copies(tensors: list[torch.Tensor], name: str, attributes: str) -> list[torch.Tensor]:
        return [tensor.clone() for tensor in tensors]  # a custom op may not return its own inputs

    op = torch.library.custom_op(f"fxhlo::{name}", copies, mutates_args=())
    op.register_fake(copies)
    op.register_autograd(lambda context, gradients: (gradients, None, None))
    return getattr(torch.ops.fxhlo, name).default


MARK_INPUTS, MARK_OUTPUTS = _define("mark_inputs"), _define("mark_outputs")


@untraced
def _as_json(attributes: dict[str, Any]) -> str:
    return json.dumps(attributes)


class StableHLOCompositeBuilder:
    """What is computed from `mark_inputs` to `mark_outputs` becomes one composite with this name and these attributes.

    Both give back copies of their tensors, a lone one by itself. Eager results and gradients do not change.
    `attr` may be set or edited until `mark_outputs`.
    """

    def __init__(self, name: str, attr: Mapping[str, Any] | None = None) -> None:
        if "." not in name.strip("."):
            raise ValueError(f"a composite's name needs a namespace, as in mylib.op, but this is {name!r}")
        self.name, self.attr = name, {} if attr is None else attr
        _as_json(dict(self.attr))  # what JSON cannot hold fails here, at the line that gave it

    def mark_inputs(self, *tensors: torch.Tensor) -> Any:
        return self._mark(MARK_INPUTS, tensors)

    def mark_outputs(self, *tensors: torch.Tensor) -> Any:
        return self._mark(MARK_OUTPUTS, tensors)

    def _mark(self, op: Any, tensors: tuple[torch.Tensor, ...]) -> Any:
        if not tensors or not all(isinstance(tensor, torch.Tensor) for tensor in tensors):
            raise TypeError(f"{self.name}: expected one or more tensors to mark")
        marked = op(list(tensors), self.name, _as_json(dict(self.attr or {})))
        return marked[0] if len(marked) == 1 else tuple(marked)
