"""`Program`: an imported model, as users hold it. It is a face over a `Runtime`, which has the module and the store."""

import copy
import functools
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from fxhlo import archive, rendering
from fxhlo.adapters import autograd
from fxhlo.bridges.jax_function import to_jax
from fxhlo.bridges.sharding import Mesh
from fxhlo.checking import sample_verdict
from fxhlo.retracing import Traces
from fxhlo.runtime import Runtime, variants
from fxhlo.runtime.store import StateDict
from fxhlo.signature import Signature, guards
from fxhlo.training.optimizers import TracedOptimizer
from fxhlo.transforms import large_constants, serializing
from fxhlo_maps import hlo
from fxhlo_maps.errors import InputError
from fxhlo_maps.hlo import TensorType


class Program:
    """A StableHLO module with its weights. Made by `export`, `import_program`, `import_graph` and `load`."""

    def __init__(self, runtimes: Runtime | Sequence[Runtime], traces: Traces | None = None) -> None:
        """Several runtimes are over one store, and differ in their bounds. The largest comes last."""
        self._use([runtimes] if isinstance(runtimes, Runtime) else runtimes, traces)

    def _use(self, runtimes: Sequence[Runtime], traces: Traces | None = None) -> None:
        self._runtimes, self._runtime = runtimes, runtimes[-1]
        self._call = functools.partial(variants.call, runtimes) if runtimes[1:] else (traces or runtimes[0]).call

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run on the back end. Takes and returns torch tensors, in the model's own structure."""
        return self._call(args, kwargs)

    def __repr__(self) -> str:
        signature = self.signature
        inputs, outputs = (
            ", ".join(f"{slot.name}: {TensorType(slot.sizes, slot.dtype)}" for slot in slots)
            for slots in (signature.inputs, [signature.results[index] for index in signature.outputs.values()])
        )
        return f"<fxhlo.Program ({inputs}) -> ({outputs}), {self._totals()}>"

    def _repr_html_(self) -> str:
        arguments = self.signature.arguments
        sections = {
            "inputs": [slot for slot in arguments if not slot.is_weight],
            "results": self.signature.results,
            "weights": [slot for slot in arguments if slot.is_weight],
            "kinds of op": [f"{name}: {count}" for name, count in self._op_counts().most_common()],
        }
        return rendering.render("program.html", summary=self._totals(), sections=sections)

    def _totals(self) -> str:
        elements = sum(tensor.numel() for tensor in self._runtime.store.initial.values())
        return f"ops: {self._op_counts().total():,}, weight elements: {elements:,}"

    @property
    def signature(self) -> Signature:
        """Each argument and result of `@main`, and the conditions on their sizes."""
        return self._runtime.signature

    @property
    def variants(self) -> tuple[Self, ...]:
        """A program for each module that a list of bounds has made, the smallest first. All share this one's state."""
        return tuple(self._over(runtime) for runtime in self._runtimes)

    @property
    def weights(self) -> Mapping[str, torch.Tensor]:
        """The tensors by state_dict name, with the state as the calls so far have left it."""
        return StateDict(self._runtime.store, self._runtime.lowered.weights.holders)

    def text(self, *, locations: bool = False, elide: bool = False) -> str:
        """The module as MLIR text. With `locations`, each op names its module path, FX node and source line.

        With `elide`, large constants are left out, which makes a text for reading only.
        """
        with self._runtime.lock:
            return serializing.text(large_constants.dumped(self._runtime.lowered), locations, elide)

    def bytecode(self, *, target_version: str | None = None) -> bytes:
        """The module as a StableHLO portable artifact, of the newest version or for an older consumer."""
        with self._runtime.lock:
            lowered = self._runtime.lowered
            return serializing.portable(large_constants.dumped(lowered), target_version, lowered.ops)

    def op_counts(self) -> Counter[str]:
        """How often each StableHLO op appears, inside regions too."""
        with self._runtime.lock:
            large_constants.require_its_ops(self._runtime.lowered)
            return self._op_counts()

    def _op_counts(self) -> Counter[str]:
        with self._runtime.lock:
            return large_constants.op_counts(self._runtime.lowered.template)

    def arguments(self, /, *args: Any, **kwargs: Any) -> list[np.ndarray]:
        """The arrays that `@main` takes for this call, in order. The state does not advance."""
        return [*map(hlo.to_numpy, self._serving(args, kwargs).arguments(args, kwargs)[0])]

    def compiled_text(self, /, *args: Any, **kwargs: Any) -> str:
        """The HLO that XLA runs for this call, optimised and partitioned. The state does not advance."""
        return self._serving(args, kwargs).compiled_text(args, kwargs)

    def to_jax(self) -> tuple[dict[str, Any], Callable[..., Any]]:
        """A copy of the current weights as JAX arrays, and a pure function `fn(weights, *args, **kwargs)`.

        For a program with state, `fn` gives `(outputs, new weights)`.
        """
        return to_jax(self._current())

    def reset(self, *, seed: int | None = None) -> None:
        """Put the state back as it was at import. A `seed` also starts another stream of random numbers."""
        if not isinstance(seed, int | None):
            raise TypeError(f"seed: expected an int, but got {seed!r}")
        self._runtime.store.reset(seed)

    def shard(self, mesh: Any, specs: Mapping[Any, Any]) -> Self:
        """A program that runs on a `jax.sharding.Mesh`. It starts from a copy of this one's current state.

        `specs` maps patterns for the names of weights and inputs, such as "*.q_proj.weight", to `PartitionSpec`s.
        """
        return self._like(self._runtimes[0].derived(backend=Mesh(mesh, specs, self._runtime.snapshot())))

    def specialize(self, /, **fixed: int) -> Self:
        """A program with these named sizes fixed. It starts from a copy of this one's current state."""
        return self._over(self._runtime.specialized(guards.chosen_sizes(self.signature, fixed)))

    def bounded(self, /, **bounds: int | Sequence[int]) -> Self:
        """A program whose module has static shapes, and serves every size up to these bounds.

        A size that is left out gets the bound that its range or the data gives. A list makes a module for each bound,
        and a call takes the smallest that fits. The program starts from a copy of this one's current state.
        """
        return self._over(*variants.bounded(self._runtime, bounds))

    def with_weights(self, weights: Mapping[str, torch.Tensor]) -> Self:
        """A program with the same module, and these tensors in place of its own of the same names."""
        return self._like(self._runtimes[0].with_weights(weights))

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
        runtime, has_sample = self._current(), args is not None or kwargs is not None
        archive.check_format(format, has_sample)
        if expected is not None and not has_sample:
            raise ValueError("expected outputs need the arguments that they are for")
        sample = sample_verdict.sample_of(runtime, args, kwargs, expected) if has_sample else None
        weights = runtime.snapshot().weights
        modules = [replace(each.lowered, weights=weights) for each in self._runtimes]
        archive.save(Path(folder), modules, sample, format, target_version)

    def _current(self) -> Runtime:
        """With all that it takes from outside brought up to date."""
        return self._runtime

    def _serving(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Runtime:
        """The one that would take this call."""
        only = self._current()
        return (
            variants.first_that_fits(self._runtimes, lambda each: each.fitting(args, kwargs))
            if self._runtimes[1:]
            else only
        )

    def _over(self, *runtimes: Runtime) -> Self:
        """A program of the same kind. A training step stays tied to its optimiser."""
        program = copy.copy(self)
        program._use(runtimes)
        return program

    def _like(self, first: Runtime) -> Self:
        """Likewise, with this one's other modules too."""
        return self._over(*variants.beside(first, [each.lowered for each in self._runtimes[1:]]))


class TrainingStep(Program):
    """Each call runs forward, backward and update, and gives the loss. Made by `export_training_step`."""

    def __init__(self, runtime: Runtime, optimizer: TracedOptimizer) -> None:
        super().__init__(runtime)
        self._optimizer = optimizer

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with self._runtime.lock:
            self._current()
            loss = self._call(args, kwargs)
        autograd.note_step(self._optimizer.optimizer)
        return loss

    def with_weights(self, weights: Mapping[str, torch.Tensor]) -> Self:
        program = super().with_weights(weights)
        if rates := self._optimizer.rate_names() & weights.keys():
            raise InputError(f"the step reads {min(rates)} from its optimiser; set it in optimizer.param_groups")
        return program

    def optimizer_state_dict(self) -> dict[str, Any]:
        """The state as the calls so far have left it, for `optimizer.load_state_dict`."""
        with self._runtime.lock:
            return self._optimizer.state_dict(self.weights.__getitem__)

    def _current(self) -> Runtime:
        self._optimizer.refresh(self._runtime.store.slots)
        return self._runtime
