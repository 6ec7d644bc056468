"""Traces several calls in a row, to learn whether what one leaves behind shows in the results of the next.

The second call meets what the first has changed. What the second changes again is taken to change in every call, and
is `Unknown` from then on. Once a call changes nothing else, all later ones go as it did.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from fxhlo.adapters import storage
from fxhlo.adapters import torch_internals as internals
from fxhlo.adapters.torch_internals import pytree
from fxhlo.capture import Captured
from fxhlo.capture.shape_specs import dynamic_axes
from fxhlo.python_state.calls import Calls, make_unknown
from fxhlo.python_state.likeness import Likeness, written_weights
from fxhlo.python_state.snapshot import Snapshot, is_dense

_MOST_CALLS = 6


class Route(NamedTuple):
    """How one kind of program is traced."""

    # `trace(around)` captures the model's one call, which it makes as `around(call, args, kwargs)`.
    trace: Callable[[Callable[..., Any]], Captured]
    # `record(module, args, dynamic_shapes)` captures another module, in which `step` stands for that call.
    record: Callable[[torch.nn.Module, Any, Any], Captured]
    step: Callable[..., Any]
    trained: Sequence[torch.Tensor] = ()  # parameters that the user will change between calls
    carries_flags: bool = (
        False  # a symbol in a flag's place would answer `flag is True` wrongly, unless the tracer sees to it
    )


def later_difference(calls: Calls, route: Route, example: Any, captured: Captured) -> str | None:
    """The line at which a later call parts from the first, if one does. Raises `Dependence` if one might."""
    probe = _Probe(calls, route, example, captured)
    module = torch.nn.Module()
    module.model, module.forward = calls.owner, probe.forward
    args = [pytree.tree_map_only(torch.Tensor, _another, probe.examples) for _ in range(_MOST_CALLS)]
    shapes = ([probe.dynamic_shapes] * _MOST_CALLS,) if probe.examples else None  # torch takes none for no inputs
    likeness = Likeness(route.record(module, (args,), shapes))

    (tree, *trees), count = probe.trees, len(probe.examples)
    if len(probe.trees) == _MOST_CALLS or any(each != tree for each in trees):
        return ""
    for call in range(1, len(probe.trees)):
        results = likeness.outputs[call * tree.num_leaves :][: tree.num_leaves]
        given = dict(zip(likeness.inputs[:count], likeness.inputs[call * count :]))
        if (line := likeness.difference(likeness.outputs[: tree.num_leaves], results, given)) is not None:
            return line
    return None


def _another(tensor: torch.Tensor) -> torch.Tensor:
    """Torch takes one object for one input."""
    return tensor.detach().requires_grad_(tensor.requires_grad)


class _Probe:
    """Each call gets inputs of its own, and values of its own for the weights that change between calls."""

    def __init__(self, calls: Calls, route: Route, example: Any, captured: Captured) -> None:
        self._calls, self._step = calls, route.step
        self._leaves, self._tree = pytree.tree_flatten(example)
        traced = [source.example for source in captured.sources if source.is_input]
        self._given = [index for index, each in enumerate(traced) if isinstance(each, torch.Tensor | torch.SymInt)]
        # One that is overwritten unread, such as a table that the first call fills, needs no other values.
        written, overwritten = written_weights(captured), Likeness(captured).unread_weights()
        varying = [*written, *route.trained]
        held = {name: slot.value for name, slot in calls.real.slots.items() if is_dense(slot.value)}
        names = {storage.identity(tensor): name for name, tensor in (held | calls.carrier.tensors).items()}
        self._weights = {names[key]: each for each in varying if (key := storage.identity(each)) in names}
        kept = {*map(storage.identity, overwritten)} - {*map(storage.identity, route.trained)}
        self._renewed = [name for name, each in self._weights.items() if storage.identity(each) not in kept]
        self.examples = [*(self._leaves[index] for index in self._given), *map(self._weights.get, self._renewed)]
        self.dynamic_shapes = [*(dynamic_axes(traced[index]) for index in self._given), *[None] * len(self._renewed)]
        self.trees: list[Any] = []  # of each call's results

    def forward(self, inputs_of_calls: Sequence[Sequence[Any]]) -> list[Any]:
        results, unknown = [], set[str]()
        with self._calls.undone():
            for inputs in inputs_of_calls:
                if unknown:
                    make_unknown(Snapshot(self._calls.model), unknown)
                given, changed = self._call(inputs)
                flat, tree = pytree.tree_flatten(given)
                results += flat
                self.trees.append(tree)
                if len(self.trees) > 1:
                    if changed <= unknown:
                        break
                    unknown |= changed
        self._calls.renewed = unknown
        return results

    def _call(self, inputs: Sequence[Any]) -> tuple[Any, set[str]]:
        """Its outputs, with what it leaves in its inputs and weights, and the names of all else that it changes."""
        start, given = Snapshot(self._calls.model), dict(zip(self._given, inputs))
        fakes = {name: slot.value for name, slot in start.slots.items() if type(slot.value) is internals.FakeTensor}
        weights = {name: fakes.get(name, real) for name, real in self._weights.items()}
        with torch.no_grad():
            for name, value in zip(self._renewed, inputs[len(given) :]):
                weights[name].copy_(value)

        def noted(tensor: torch.Tensor) -> torch.Tensor:
            written.append(tensor)
            return tensor

        written: list[torch.Tensor] = []
        args, kwargs = self._tree.unflatten([given.get(index, leaf) for index, leaf in enumerate(self._leaves)])
        with internals.before_writes(noted):
            results = self._calls.make(self._step, args, kwargs, start), [*given.values(), *weights.values()]
        memory = {*map(storage.storage_identity, filter(is_dense, written))}
        memory -= {*map(storage.storage_identity, weights.values())}
        changed = {name for name, x in fakes.items() if is_dense(x) and storage.storage_identity(x) in memory}
        changed |= {change.name for change in self._calls.changes}
        return pytree.tree_map_only(torch.Tensor, torch.clone, results), changed
