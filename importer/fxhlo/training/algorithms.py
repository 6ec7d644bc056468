"""The optimisers' formulas. To add one, write a class and list it in `algorithm_for`."""

from collections.abc import Mapping
from typing import Any, Protocol

import torch
from torch import Tensor

from fxhlo.adapters import autograd
from fxhlo_maps.errors import UnsupportedError

Group = Mapping[str, Any]
Tensors = dict[str, Tensor]


class Algorithm(Protocol):
    def settings(self, group: Group) -> dict[str, bool]:
        """What decides the form of the update, and so cannot change after the import."""

    def rates(self, group: Group) -> dict[str, float]:
        """The numbers that a scheduler may change."""

    def state(self, settings: Group) -> list[str]:
        """The tensors kept for each parameter. "step" counts the updates, this one included."""

    def update(self, parameter: Tensor, gradient: Tensor, state: Tensors, rates: Tensors, settings: Group) -> Tensor:
        """The new parameter. The new state is assigned to `state`."""

    def as_in_torch(self, state: Tensors) -> Tensors:
        """One parameter's state as the torch optimiser holds it."""


class SGD:
    def settings(self, group: Group) -> dict[str, bool]:
        return {key: bool(group[key]) for key in ("momentum", "dampening", "nesterov", "maximize")}

    def rates(self, group: Group) -> dict[str, float]:
        return {"lr": float(group["lr"])} | _nonzero(group, "momentum", "dampening", "weight_decay")

    def state(self, settings: Group) -> list[str]:
        return ["momentum_buffer", *["step"] * settings["dampening"]] if settings["momentum"] else []

    def update(self, parameter: Tensor, gradient: Tensor, state: Tensors, rates: Tensors, settings: Group) -> Tensor:
        if "weight_decay" in rates:
            gradient = gradient + rates["weight_decay"] * parameter
        if settings["momentum"]:
            added = gradient
            if settings["dampening"]:  # torch starts the buffer from the first gradient, undamped
                added = gradient * (1 - rates["dampening"] * (state["step"] > 1))
            state["momentum_buffer"] = velocity = rates["momentum"] * state["momentum_buffer"] + added
            gradient = gradient + rates["momentum"] * velocity if settings["nesterov"] else velocity
        return parameter - rates["lr"] * gradient

    def as_in_torch(self, state: Tensors) -> Tensors:
        return {key: tensor for key, tensor in state.items() if key != "step"} if state.get("step", 1) else {}


class Adam:
    """And AdamW, which is Adam with `decoupled_weight_decay`."""

    def settings(self, group: Group) -> dict[str, bool]:
        return {key: bool(group[key]) for key in ("amsgrad", "decoupled_weight_decay", "maximize")}

    def rates(self, group: Group) -> dict[str, float]:
        # In float32, 1 - 0.999 keeps only four digits, so the complements are taken on the host.
        complements = {f"one_minus_beta{index}": 1 - float(beta) for index, beta in enumerate(group["betas"], 1)}
        return {"lr": float(group["lr"]), **complements, "eps": float(group["eps"])} | _nonzero(group, "weight_decay")

    def state(self, settings: Group) -> list[str]:
        return ["step", "exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * settings["amsgrad"]]

    def update(self, parameter: Tensor, gradient: Tensor, state: Tensors, rates: Tensors, settings: Group) -> Tensor:
        if "weight_decay" in rates and settings["decoupled_weight_decay"]:
            parameter = parameter * (1 - rates["lr"] * rates["weight_decay"])
        elif "weight_decay" in rates:
            gradient = gradient + rates["weight_decay"] * parameter
        first, second = rates["one_minus_beta1"], rates["one_minus_beta2"]
        state["exp_avg"] = mean = state["exp_avg"] + first * (gradient - state["exp_avg"])
        state["exp_avg_sq"] = square = state["exp_avg_sq"] * (1 - second) + second * gradient * gradient
        if settings["amsgrad"]:
            state["max_exp_avg_sq"] = square = torch.maximum(state["max_exp_avg_sq"], square)
        spread = square.sqrt() / _bias_correction(second, state["step"]).sqrt() + rates["eps"]
        return parameter - rates["lr"] / _bias_correction(first, state["step"]) * (mean / spread)

    def as_in_torch(self, state: Tensors) -> Tensors:
        return state


def _bias_correction(one_minus_beta: Tensor, step: Tensor) -> Tensor:
    """1 - beta**step, without the cancellation."""
    return -torch.expm1(step * torch.log1p(-one_minus_beta))


def _nonzero(group: Group, *keys: str) -> dict[str, float]:
    return {key: float(group[key]) for key in keys if group[key]}


def algorithm_for(optimizer: torch.optim.Optimizer) -> Algorithm:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"expected a torch.optim.Optimizer after the model, not a {type(optimizer).__name__}")
    # A subclass may compute anything.
    known: dict[type, Algorithm] = {torch.optim.SGD: SGD(), torch.optim.Adam: Adam(), torch.optim.AdamW: Adam()}
    if type(optimizer) not in known:
        raise UnsupportedError(
            f"a training step takes torch.optim's SGD, Adam or AdamW, not {type(optimizer).__name__}; "
            "for another optimiser, use fxhlo.export_gradients"
        )
    if autograd.step_hooks(optimizer, "post"):
        raise UnsupportedError("the optimiser has step post-hooks, which a module cannot call")
    if any(group["differentiable"] for group in optimizer.param_groups):
        raise UnsupportedError("the optimiser has differentiable=True, but autograd cannot see into a training step")
    return known[type(optimizer)]
