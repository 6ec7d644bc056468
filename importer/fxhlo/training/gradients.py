"""`Gradients`: a program that expects its parameters to change between calls."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fxhlo.lower import Lowered
from fxhlo.program import Program


class Gradients(Program):
    """Gives the loss and its gradients. Made by `export_gradients`.

    A program notices a new value by a tensor's count of writes, which torch's fused optimisers do not advance. So the
    trained parameters count as written before every call. That is free wherever the device shares their memory.
    """

    def __init__(self, lowered: Lowered, device: Any, trained: Collection[str]) -> None:
        # `.data` shares the memory and not the count, on which the model's own backward passes rely.
        self._trained = {name: tensor.data for name, tensor in lowered.weights.items() if name in trained}
        super().__init__(replace(lowered, weights={**lowered.weights, **self._trained}), device)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        torch.autograd.graph.increment_version(self._trained.values())
        return super().__call__(*args, **kwargs)

    def arguments(self, /, *args: Any, **kwargs: Any) -> list[np.ndarray]:
        torch.autograd.graph.increment_version(self._trained.values())
        return super().arguments(*args, **kwargs)

    def _like(self, lowered: Lowered, device: Any) -> "Gradients":
        return Gradients(lowered, device, self._trained.keys())
