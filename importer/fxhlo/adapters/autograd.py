"""The private parts of torch that differentiating needs: autograd's, the optimisers' and AOTAutograd's.

The heavy modules are imported where they are used, so that `import fxhlo` does not pay for them.
"""

import contextlib
import operator
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode_temporarily

from fxhlo.adapters.torch_internals import ShapeSandbox, pytree
from fxhlo_maps.schemas import Op

__all__ = ["unset_fake_temporarily"]

MODULE_CALL = torch.nn.Module._call_impl.__code__
_AUTOGRAD_KEYS = (torch._C.DispatchKey.AutogradCPU, torch._C.DispatchKey.AutogradCUDA)


@contextlib.contextmanager
def tracing(sandbox: ShapeSandbox, has_autograd: bool, has_gradients: bool) -> Iterator[None]:
    """Run a model on fake tensors. It takes the branches that it takes under `torch.export`."""
    from torch._export.non_strict_utils import _NonStrictTorchFunctionHandler
    from torch._export.utils import _compiling_state_context
    from torch.export._trace import _ignore_backend_decomps

    # The counters start high only to keep clear of a program's own symbols, which these are about to be.
    sandbox.env.unbacked_symint_counter = sandbox.env.unbacked_symfloat_counter = 0
    with (
        torch.inference_mode(False),
        sandbox.active(whole_composites=not has_autograd),
        torch.set_grad_enabled(has_gradients),
        torch.jit.optimized_execution(False),
        torch.autograd.set_multithreading_enabled(False),
        torch.autograd._force_original_view_tracking(True),  # or a write to a view is differentiated by `as_strided`
        _compiling_state_context(),
        _ignore_backend_decomps(),
        _NonStrictTorchFunctionHandler(),
    ):
        yield


@contextlib.contextmanager
def above_autograd(kernels: Mapping[Op, Callable[..., Any]]) -> Iterator[None]:
    """While tracing, call these for composite ops: after autocast, and before autograd takes the op apart."""
    thread, before = threading.get_ident(), {op: dict(op.py_kernels) for op in kernels}

    def for_this_thread(op: Op) -> Callable[..., Any]:
        return lambda *args, **kwargs: (kernels[op] if threading.get_ident() == thread else op.decompose)(
            *args, **kwargs
        )

    try:
        for op in kernels:
            op.py_kernels.update(dict.fromkeys(_AUTOGRAD_KEYS, for_this_thread(op)))
            op._dispatch_cache.clear()
        yield
    finally:
        for op in kernels:
            op.py_kernels.clear()
            op.py_kernels.update(before[op])
            op._dispatch_cache.clear()


@contextlib.contextmanager
def with_own_formulas(ops: Iterable[Op]) -> Iterator[None]:
    """While tracing, torch would differentiate a decomposition of these ops instead."""
    before = {op: op.py_kernels.pop(torch._C.DispatchKey.Autograd, None) for op in ops}
    try:
        for op in before:
            op._dispatch_cache.clear()
        yield
    finally:
        for op, kernel in before.items():
            op.py_kernels.update({torch._C.DispatchKey.Autograd: kernel} if kernel else {})
            op._dispatch_cache.clear()


def below_autograd() -> contextlib.AbstractContextManager[None]:
    return torch._C._AutoDispatchBelowAutograd()


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """Hide ops from the dispatch mode that records, if it is listening. They still run on fake tensors."""
    is_listening = not isinstance(_get_current_dispatch_mode(), FakeTensorMode | None)
    with _pop_mode_temporarily() if is_listening else contextlib.nullcontext():
        yield


def make_parameter(fake: torch.Tensor, requires_grad: bool) -> None:
    fake._is_param = True  # what `isinstance(fake, Parameter)` looks at
    fake.requires_grad_(requires_grad)


def last_autograd_step() -> int:
    """The number of the step that autograd has noted last."""
    return torch._C._autograd._get_sequence_nr() - 1


def step_being_differentiated() -> int | None:
    """During the backward pass, the number of the step whose formula is running."""
    step = torch._C._current_autograd_node()
    return None if step is None else step._sequence_nr()


def gradient_hooks(parameter: torch.Tensor) -> Iterable[Callable[..., Any]]:
    return (parameter._backward_hooks or {}).values()


def has_accumulation_hooks(parameter: torch.Tensor) -> bool:
    return bool(parameter._post_accumulate_grad_hooks)


def steps_behind(outputs: Any) -> dict[Any, int]:
    """Each step that a backward pass from these tensors can take, with its number."""
    waiting, found = [getattr(x, "grad_fn", None) for x in pytree.tree_leaves(outputs)], {}
    while waiting:
        if (step := waiting.pop()) is not None and step not in found and not hasattr(step, "variable"):
            found[step] = step._sequence_nr()
            waiting += [following for following, _ in step.next_functions]
    return found


def is_users_function(step: Any) -> bool:
    """Whether it is the backward pass of a `torch.autograd.Function` that is not ours."""
    return not getattr(getattr(step, "_forward_cls", None), "__module__", "fxhlo.").startswith("fxhlo.")


def leaves_after(step: Any) -> list[torch.Tensor]:
    """The tensors without a history that a step hands gradients to."""
    return [following.variable for following, _ in step.next_functions if hasattr(following, "variable")]


def step_hooks(optimizer: torch.optim.Optimizer, when: str) -> list[Callable[..., Any]]:
    """Those that run "pre" or "post" each step: the global ones, and then the optimiser's own."""
    shared = getattr(sys.modules[torch.optim.Optimizer.__module__], f"_global_optimizer_{when}_hooks")
    return [*shared.values(), *getattr(optimizer, f"_optimizer_step_{when}_hooks").values()]


def note_step(optimizer: torch.optim.Optimizer) -> None:
    """A scheduler warns if it steps before its optimiser has."""
    optimizer._opt_called = True


def through_aot_autograd(graph: torch.fx.GraphModule, examples: Any, **compilers: Callable[..., Any]) -> Any:
    """Split a Dynamo graph into functional ATen graphs. Each compiler gives a function of a list of inputs."""
    from torch._dynamo.backends.common import aot_autograd

    def boxed(compiler: Callable[..., Any]) -> Callable[..., Any]:
        def compile_graph(module: torch.fx.GraphModule, inputs: Any) -> Any:
            compiled = compiler(module)

            def run(arguments: list[Any]) -> Any:
                return compiled(arguments)

            run._boxed_call = True  # type: ignore[attr-defined]
            return run

        return compile_graph

    boxes = {name: boxed(compiler) for name, compiler in compilers.items()}
    return aot_autograd(**boxes, partition_fn=_split_passes)(graph, examples)


def _split_passes(joint: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
    """The backward pass computes again what is cheap or checkpointed, but never repeats a draw of random numbers."""
    from torch._functorch.partitioners import min_cut_rematerialization_partition
    from torch.utils.checkpoint import CheckpointPolicy

    for node in joint.graph.nodes:
        if "recompute" in node.meta and torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            for each in (node, *(user for user in node.users if user.target is operator.getitem)):
                each.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return min_cut_rematerialization_partition(joint, *args, **kwargs)
