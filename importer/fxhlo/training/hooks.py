"""An optimiser's step pre-hooks, such as one that clips the gradients, traced just before the update."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from fxhlo.adapters.patching import assigned
from fxhlo.python_state import changes
from fxhlo.python_state.snapshot import Snapshot
from fxhlo.training.optimizers import TracedOptimizer
from fxhlo_maps.errors import UnsupportedError


class _Withheld(dict[Any, Any]):
    """What changes from step to step, and a trace would take for a constant."""

    def __missing__(self, *_: Any) -> NoReturn:
        raise UnsupportedError(
            "a step hook may read the parameters and their gradients, not the optimiser's state or rates"
        )

    get = items = values = __setitem__ = __missing__


def hooked(traced: TracedOptimizer, fakes: Mapping[str, Tensor], gradients: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The gradients as the hooks leave them. `fakes` are the parameters that the model has during the trace."""
    optimizer = traced.optimizer
    groups = [_Withheld(params=[fakes[name] for name in group.parameters]) for group in traced.groups]
    with contextlib.ExitStack() as undo:
        undo.enter_context(assigned(optimizer, "param_groups", groups))
        undo.enter_context(assigned(optimizer, "state", _Withheld()))
        undo.enter_context(_forwarding_gradients({real: fakes[name] for name, real in traced.model_parameters.items()}))
        for name, gradient in gradients.items():
            fakes[name].grad = gradient.clone()  # autograd may give one tensor, or an expanded one, to several
            undo.callback(setattr, fakes[name], "grad", None)
        _call(traced.hooks, optimizer)
        return {name: fakes[name].grad for name in traced.parameters if fakes[name].grad is not None}


def _call(hooks: Sequence[Callable[..., Any]], optimizer: torch.optim.Optimizer) -> None:
    before = Snapshot(hooks)
    try:
        for hook in hooks:
            if hook(optimizer, (optimizer,), {}) is not None:
                raise UnsupportedError("a step pre-hook must return None here")
        if changed := changes.since(before, hooks):
            name = changes.described(changed[0].slot, before)
            raise UnsupportedError(
                f"a step hook changes {name}, which a module cannot do; let it change only gradients"
            )
    finally:
        before.restore()


@contextlib.contextmanager
def _forwarding_gradients(fakes: Mapping[Tensor, Tensor]) -> Iterator[None]:
    """For a hook that has kept the real parameters in a list of its own."""
    grad = property(
        lambda self: Tensor.grad.__get__(fakes.get(self, self)),
        lambda self, value: Tensor.grad.__set__(fakes.get(self, self), value),
    )
    with assigned(torch.nn.Parameter, "grad", grad):
        yield
