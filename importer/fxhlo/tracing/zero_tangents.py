"""Plain zeros for autograd's `ZeroTensor`, a tangent of zero, whose own kernels mistake a fake tensor's device."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxhlo.adapters import storage
from fxhlo_maps.schemas import Op

aten = torch.ops.aten


def kernels() -> dict[Op, Callable[..., Any]]:
    """For one trace. As in eager, such a zero stays zero when it is multiplied by an infinity, or divided by zero."""
    zeros: dict[int, Tensor] = {}  # by storage, which views share

    def made(*args: Any, **kwargs: Any) -> Tensor:
        result = aten.zeros.default(*args, **kwargs)
        zeros[storage.storage_identity(result)] = result
        return result

    def absorbing(count: int, *operands: Any) -> Any:
        """If one of the first `count` operands is such a zero."""
        if not any(isinstance(x, Tensor) and storage.storage_identity(x) in zeros for x in operands[:count]):
            return NotImplemented
        tensors = [x for x in operands if isinstance(x, Tensor)]
        shape = torch.broadcast_shapes(*(x.shape for x in tensors))
        return made(shape, dtype=torch.result_type(*operands), device=max(tensors, key=Tensor.dim).device)

    return {
        aten._efficientzerotensor.default: made,
        aten.mul.Tensor: functools.partial(absorbing, 2),
        aten.div.Tensor: functools.partial(absorbing, 1),
    }
