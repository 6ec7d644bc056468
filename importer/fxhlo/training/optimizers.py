"""An optimiser's update, recorded after the backward pass. Its state and its rates are ordinary buffers."""

from collections.abc import Callable, Container, Mapping
from typing import Any

import torch
from torch import Tensor

from fxhlo.adapters import autograd
from fxhlo.capture import Source
from fxhlo.signature import Role
from fxhlo.tracing.recorder import ModelRecorder
from fxhlo.training.algorithms import Algorithm
from fxhlo_maps import hlo
from fxhlo_maps.errors import InputError, UnsupportedError


class TracedOptimizer:
    """Ties a program's buffers to a torch optimiser."""

    def __init__(self, optimizer: torch.optim.Optimizer, algorithm: Algorithm, model: torch.nn.Module) -> None:
        self.optimizer, self.algorithm = optimizer, algorithm
        self.hooks, self.model_parameters = autograd.step_hooks(optimizer, "pre"), dict(model.named_parameters())
        names = {id(parameter): name for name, parameter in self.model_parameters.items()}
        if any(id(parameter) not in names for group in optimizer.param_groups for parameter in group["params"]):
            raise UnsupportedError("the optimiser holds a tensor that is not among the model's parameters")
        self.groups = [
            _Group(index, group, self.algorithm, {names[id(each)]: each for each in group["params"]})
            for index, group in enumerate(optimizer.param_groups)
        ]
        self.parameters = {name: each for group in self.groups for name, each in group.parameters.items()}
        if len(self.parameters) != sum(len(group["params"]) for group in optimizer.param_groups):
            raise UnsupportedError("the optimiser lists a parameter twice; give it model.parameters(), which does not")
        self._requires_grad = {name: each.requires_grad for name, each in self.parameters.items()}
        # For each parameter that is updated, the buffer that holds each entry of its state.
        self.state_names: dict[str, dict[str, str]] = {}

    @torch.no_grad()
    def record_update(self, recorder: ModelRecorder, gradients: Mapping[str, Tensor]) -> None:
        taken = {source.name for source in recorder.sources.values()}

        def buffer(name: str, tensor: Tensor) -> Tensor:
            if name in taken:
                raise UnsupportedError(f"the model has a weight named {name}, which the optimiser needs for its own")
            return recorder.stand_in(Source(name, Role.BUFFER, tensor))

        for group in self.groups:
            trained = {name: parameter for name, parameter in group.parameters.items() if name in gradients}
            rates = {key: buffer(group.name_of(key), rate) for key, rate in group.rates.items()} if trained else {}
            counters: dict[float, tuple[str, Tensor]] = {}  # parameters that have taken as many steps share one
            for name, parameter in trained.items():
                with autograd.unrecorded(), autograd.unset_fake_temporarily():
                    steps, initial = self._initial_state(group, parameter)
                    count = None if steps is None else torch.tensor(steps, dtype=group.dtype)
                self.state_names[name] = {key: f"{name}.{key}" for key in initial}
                state = {key: buffer(f"{name}.{key}", tensor) for key, tensor in initial.items()}
                if steps is not None:
                    if steps not in counters:
                        counter = group.name_of(f"step{len(counters) or ''}")
                        counters[steps] = counter, buffer(counter, count).add_(1)
                    self.state_names[name]["step"], state["step"] = counters[steps]
                _update(group, recorder.fake_of(parameter), gradients[name], state, rates)

    def _initial_state(self, group: "_Group", parameter: Tensor) -> tuple[float | None, dict[str, Tensor]]:
        """The steps taken so far, if the algorithm counts them, and the tensors to start from."""
        known = {key: value for key, value in self.optimizer.state.get(parameter, {}).items() if value is not None}
        keys = self.algorithm.state(group.settings)
        tensors = {key: known[key] if key in known else torch.zeros_like(parameter) for key in keys if key != "step"}
        return float(known.get("step", bool(known))) if "step" in keys else None, tensors

    def refresh(self, arguments: Container[str]) -> None:
        """Copy the optimiser's current rates into the buffers among a program's `arguments`."""
        if len(self.optimizer.param_groups) != len(self.groups):
            raise InputError("the optimiser has gained or lost a group of parameters; export the step again")
        if autograd.step_hooks(self.optimizer, "pre") != self.hooks or autograd.step_hooks(self.optimizer, "post"):
            raise InputError("the optimiser has gained or lost a step hook; export the step again")
        for name, parameter in self.parameters.items():
            if parameter.requires_grad != self._requires_grad[name]:
                raise InputError(f"{name} has been frozen or unfrozen since the import; export the step again")
        for group, current in zip(self.groups, self.optimizer.param_groups):
            if list(map(id, current["params"])) != list(map(id, group.parameters.values())):
                raise group.changed("params")
            if any(name in self.state_names for name in group.parameters):
                group.refresh(current, arguments)

    def rate_names(self) -> set[str]:
        return {group.name_of(key) for group in self.groups for key in group.rates}

    def state_dict(self, weight: Callable[[str], Tensor]) -> dict[str, Any]:
        saved = self.optimizer.state_dict()
        state = dict(saved["state"])
        for group, packed in zip(self.groups, saved["param_groups"]):
            for name, index in zip(group.parameters, packed["params"]):
                entries = {key: weight(buffer) for key, buffer in self.state_names.get(name, {}).items()}
                if entries := self.algorithm.as_in_torch(entries):
                    state[index] = entries
        return saved | {"state": state}


class _Group:
    def __init__(self, index: int, group: dict[str, Any], algorithm: Algorithm, parameters: dict[str, Tensor]) -> None:
        self.index, self.algorithm, self.parameters = index, algorithm, parameters
        self.settings, self.values = algorithm.settings(group), algorithm.rates(group)
        is_double = any(each.dtype in (torch.float64, torch.complex128) for each in parameters.values())
        self.dtype = torch.float64 if is_double else torch.float32
        with torch.inference_mode(False):  # they are written to later, in any mode
            self.rates = {key: torch.tensor(value, dtype=self.dtype) for key, value in self.values.items()}

    def name_of(self, key: str) -> str:
        return f"optimizer.{self.index}.{key}"

    def refresh(self, group: dict[str, Any], arguments: Container[str]) -> None:
        settings, values = self.algorithm.settings(group), self.algorithm.rates(group)
        # A rate that has fallen to 0 is left out, and is honoured as 0.
        values = dict.fromkeys(self.values, 0.0) | values
        changed = {key: value for key, value in values.items() if value != self.values.get(key)}
        fixed = [key for key in settings if settings[key] != self.settings[key]]
        fixed += [key for key in changed if self.name_of(key) not in arguments]
        if fixed:
            raise self.changed(fixed[0])
        for key, value in changed.items():
            self.rates[key].fill_(value)
        self.values = values

    def changed(self, key: str) -> InputError:
        return InputError(
            f"the optimiser's {key} has changed in group {self.index}, but is fixed in this program; "
            "export the step again"
        )


def _update(group: _Group, parameter: Tensor, gradient: Tensor, state: dict[str, Tensor], rates: Any) -> None:
    """Half precision is computed in float32, and a complex number as its two parts."""

    def working(tensor: Tensor) -> Tensor:
        return (
            torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor.to(hlo.widened(tensor.dtype))
        )

    gradient = -working(gradient) if group.settings["maximize"] else working(gradient)
    new = {key: working(tensor) for key, tensor in state.items()}
    updated = group.algorithm.update(working(parameter), gradient, new, rates, group.settings)
    for tensor, value in [(parameter, updated), *((state[key], new[key]) for key in state if key != "step")]:
        tensor.copy_(torch.view_as_complex(value.contiguous()) if tensor.is_complex() else value)
