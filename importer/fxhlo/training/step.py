"""`TrainingStep`: a program that follows a torch optimiser's rates."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from fxhlo import autograd_internals as autograd
from fxhlo.lower import Lowered
from fxhlo.program import Program
from fxhlo.training.optimizers import TracedOptimizer
from fxhlo_maps.errors import InputError


class TrainingStep(Program):
    """Each call runs forward, backward and update, and gives the loss. Made by `export_training_step`."""

    def __init__(self, lowered: Lowered, device: Any, optimizer: TracedOptimizer) -> None:
        super().__init__(lowered, device)
        self._optimizer = optimizer
        self._argument_names = {slot.name for slot in lowered.signature.arguments}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with self._runtime.lock:
            self._refresh()
            loss = super().__call__(*args, **kwargs)
        autograd.note_step(self._optimizer.optimizer)
        return loss

    def arguments(self, /, *args: Any, **kwargs: Any) -> list[np.ndarray]:
        self._refresh()
        return super().arguments(*args, **kwargs)

    def to_jax(self) -> Any:
        self._refresh()
        return super().to_jax()

    def with_weights(self, weights: Mapping[str, torch.Tensor]) -> Program:
        program = super().with_weights(weights)
        if rates := self._optimizer.rate_names() & weights.keys():
            raise InputError(f"the step reads {min(rates)} from its optimiser; set it in optimizer.param_groups")
        return program

    def save(self, folder: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        self._refresh()
        super().save(folder, *args, **kwargs)

    def optimizer_state_dict(self) -> dict[str, Any]:
        """The state as the calls so far have left it, for `optimizer.load_state_dict`."""
        with self._runtime.lock:
            return self._optimizer.state_dict(self.weights.__getitem__)

    def _refresh(self) -> None:
        self._optimizer.refresh(self._argument_names)

    def _like(self, lowered: Lowered, device: Any) -> "TrainingStep":
        return TrainingStep(lowered, device, self._optimizer)
