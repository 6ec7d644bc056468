"""`Program`: an imported model, as users hold it."""

import os
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fxhlo import guards, modules, rendering
from fxhlo.integrations.jax_function import to_jax
from fxhlo.integrations.sharding import Mesh
from fxhlo.lower import Lowered
from fxhlo.rebinding import rebound
from fxhlo.runtime import Runtime
from fxhlo.signature import WEIGHT_ROLES, Signature, size_symbol
from fxhlo.transforms import constants
from fxhlo.weights import Weights
from fxhlo_maps.errors import InputError
from fxhlo_maps.hlo import TensorType, sizes
from fxhlo_maps.hlo.builder import Guard


class Program:
    """A StableHLO module with its weights. Made by `export`, `import_program` and `import_graph`."""

    def __init__(self, lowered: Lowered, device: Any = None) -> None:
        self._lowered = lowered
        self._runtime = Runtime(lowered, device)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run on XLA. Takes and returns torch tensors, in the model's own structure."""
        return self._runtime.call(args, kwargs)

    def __repr__(self) -> str:
        signature = self.signature
        inputs, outputs = (
            ", ".join(f"{slot.name}: {TensorType(slot.sizes, slot.dtype)}" for slot in slots if slot.role == role)
            for slots, role in ((signature.arguments, "input"), (signature.results, "output"))
        )
        return f"<fxhlo.Program ({inputs}) -> ({outputs}), {self._totals()}>"

    def _repr_html_(self) -> str:
        arguments = self.signature.arguments
        sections = {
            "inputs": [slot for slot in arguments if slot.role not in WEIGHT_ROLES],
            "results": self.signature.results,
            "weights": [slot for slot in arguments if slot.role in WEIGHT_ROLES],
            "kinds of op": [f"{name}: {count}" for name, count in self.op_counts().most_common()],
        }
        return rendering.render("program.html", summary=self._totals(), sections=sections)

    def _totals(self) -> str:
        elements = sum(tensor.numel() for tensor in self._lowered.weights.values())
        return f"ops: {self.op_counts().total():,}, weight elements: {elements:,}"

    @property
    def signature(self) -> Signature:
        """Each argument and result of `@main`, and the conditions on their sizes."""
        return self._lowered.signature

    @property
    def weights(self) -> Mapping[str, torch.Tensor]:
        """The tensors by state_dict name, with the state as the calls so far have left it."""
        return Weights(self._runtime.store, self._lowered.state_dict_names, self._runtime.lock)

    def text(self, *, locations: bool = False, elide: bool = False) -> str:
        """The module as MLIR text. With `locations`, each op names its module path, FX node and source line.

        With `elide`, large constants are left out, which makes a text for reading only.
        """
        with self._runtime.lock:
            return modules.text(self._lowered.module, locations, elide)

    def bytecode(self, *, target_version: str | None = None) -> bytes:
        """The module as a StableHLO portable artifact, of the newest version or for an older consumer."""
        with self._runtime.lock:
            return modules.portable(self._lowered.module, target_version)

    def op_counts(self) -> Counter[str]:
        """How often each StableHLO op appears, inside regions too."""
        with self._runtime.lock:
            return constants.op_counts(self._lowered.template)

    def arguments(self, /, *args: Any, **kwargs: Any) -> list[np.ndarray]:
        """The arrays that `@main` takes for this call, in order. The state does not advance."""
        with self._runtime.lock:
            arrays, _, _ = self._runtime.device_arguments(*self._runtime.bind(args, kwargs))
            return [np.array(array) for array in arrays]

    def compiled_text(self, /, *args: Any, **kwargs: Any) -> str:
        """The HLO that XLA runs for this call, optimised and partitioned. The state does not advance."""
        return self._runtime.compiled_text(args, kwargs)

    def to_jax(self) -> tuple[dict[str, Any], Callable[..., Any]]:
        """A copy of the current weights as JAX arrays, and a pure function `fn(weights, *args, **kwargs)`.

        For a program with state, `fn` gives `(outputs, new weights)`.
        """
        return to_jax(self._runtime)

    def shard(self, mesh: Any, specs: Mapping[Any, Any]) -> "Program":
        """A program that runs on a `jax.sharding.Mesh`. It starts from a copy of this one's current state.

        `specs` maps patterns for the names of weights and inputs, such as "*.q_proj.weight", to `PartitionSpec`s.
        """
        return self._derived(self._own_modules(self._runtime.copy_of), Mesh(mesh, specs, self._snapshot()))

    def reset(self, *, seed: int | None = None) -> None:
        """Put the state back as it was at import. A `seed` also starts another stream of random numbers."""
        if not isinstance(seed, int | None):
            raise TypeError(f"seed: expected an int, but got {seed!r}")
        with self._runtime.lock:
            if seed is not None:
                self._runtime.store.reseed(seed)
            self._runtime.store.reset()

    def specialize(self, /, **fixed: int) -> "Program":
        """A program with these named sizes fixed. It starts from a copy of this one's current state."""
        signature = self.signature
        for name, value in fixed.items():
            if name not in signature.ranges:
                raise InputError(
                    f"the program has no size named {name}; it has {', '.join(signature.ranges) or 'none'}"
                )
            if type(value) is not int:
                raise InputError(f"{name}: expected an int, but got {value!r}")
        values = {size_symbol(name): value for name, value in fixed.items()}
        guards.check_sizes(signature, values, {})
        remaining = [Guard(sizes.substituted(condition, values), reason) for condition, reason in signature.guards]
        signature = Signature(
            tuple(slot.substituted(values) for slot in signature.arguments),
            tuple(slot.substituted(values) for slot in signature.results),
            {name: span for name, span in signature.ranges.items() if name not in fixed},
            tuple(guard for guard in remaining if guard.condition is not True),
        )
        lowered = self._own_modules(lambda module: self._runtime.refined(module, signature.arguments))
        modules.relabel_shapes(lowered.template, signature.arguments, signature.results)
        return self._derived(replace(lowered, signature=signature), self._runtime.device_choice)

    def with_weights(self, weights: Mapping[str, torch.Tensor]) -> "Program":
        """A program with the same module, and these tensors in place of its own of the same names."""
        lowered, given = rebound(self._lowered, weights)
        program = self._derived(lowered, self._runtime.device_choice, afresh=given)
        program._runtime.executables = self._runtime.executables
        program._runtime.checking_executables = self._runtime.checking_executables
        return program

    def save(
        self,
        folder: str | os.PathLike[str],
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        *,
        expected: Any = None,
        format: str = "fxhlo",
        target_version: str | None = None,
    ) -> None:
        """Write the module, the weights and the current state to a folder, for `fxhlo.load` or another compiler.

        `args` and `kwargs` are kept as a sample call, with the `expected` outputs or else with this program's own.
        """
        from fxhlo import archive  # which makes programs too

        archive.save(self, folder, args, kwargs, expected, format, target_version)

    def _snapshot(self) -> Lowered:
        """What makes a program whose state at import is this one's current state."""
        with self._runtime.lock:
            weights = {name: self._runtime.store.current(name) for name in self._lowered.weights}
        return replace(self._lowered, weights=weights)

    def _own_modules(self, copy: Callable[[Any], Any]) -> Lowered:
        lowered = self._lowered
        return replace(lowered, template=copy(lowered.template), checks=lowered.checks and copy(lowered.checks))

    def _derived(self, lowered: Lowered, device: Any, afresh: Collection[str] = ()) -> "Program":
        """A program that goes on from this one's current state, and that `reset` takes to the same place."""
        store = self._runtime.store
        with self._runtime.lock:
            kept = [name for name in store.state if name not in afresh]
            program = self._like(
                replace(lowered, weights={**lowered.weights, **{n: store.initial[n] for n in kept}}), device
            )
            program._runtime.store.set_state({name: store.current(name) for name in kept})
        return program

    def _like(self, lowered: Lowered, device: Any) -> "Program":
        """A program of the same kind. A training step stays tied to its optimiser."""
        return Program(lowered, device)
