"""Captures a model's forward and backward passes as one graph.

`torch.export` keeps the ops of a forward pass, and forgets what steers autograd: `autograd.Function`s, hooks, inference
mode. So the model itself runs here, on fake tensors, and eager's own autograd differentiates it.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.export import Dim
from torch.nn.attention import SDPBackend, sdpa_kernel

from fxhlo import python_state
from fxhlo.adapters import autograd
from fxhlo.adapters import torch_internals as internals
from fxhlo.adapters.torch_internals import pytree
from fxhlo.capture import Captured, SizeFacts, fidelity, locations
from fxhlo.capture.exporting import capture_call
from fxhlo.capture.graphs import leaves, map_leaves
from fxhlo.capture.tracing import Tracer
from fxhlo.options import Options
from fxhlo.options.lowerings import Lowerings
from fxhlo.passes.strides import VIEW_OR_COPY
from fxhlo.signature import Role
from fxhlo.signature.structure import as_call
from fxhlo.training import products
from fxhlo.training.optimizers import TracedOptimizer
from fxhlo.training.recorder import JointRecorder
from fxhlo.training.stand_ins import lend_fake_weights
from fxhlo_maps import schemas
from fxhlo_maps.errors import Error, UnsupportedError
from fxhlo_maps.hlo import sizes


def capture_training(
    model: torch.nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    dynamic_shapes: Any,
    options: Options,
    optimizer: TracedOptimizer | None = None,
) -> Captured:
    """Its outputs are the loss and the gradients or, after the update by an `optimizer`, the loss alone."""
    parameters = optimizer.parameters if optimizer else dict(model.named_parameters())
    trained = [name for name, parameter in parameters.items() if parameter.requires_grad]
    step = functools.partial(_differentiate, model, trained)
    return capture_step(model, step, as_call(args, kwargs), dynamic_shapes, options, optimizer)


def capture_step(
    model: torch.nn.Module,
    step: Callable[..., Any],
    example: Any,
    dynamic_shapes: Any,
    options: Options,
    optimizer: TracedOptimizer | None = None,
) -> Captured:
    """`step` calls the model and differentiates it. For an `optimizer`, it gives the loss and the gradients."""
    parameters = optimizer.parameters if optimizer else dict(model.named_parameters())
    fidelity.refuse_subclasses(model, example)

    def trace(around: Callable[..., Any]) -> Captured:
        joint = JointTrace(model, example[0], example[1], dynamic_shapes, options)
        with joint.recording() as call:
            outputs = around(step, *call)
            if optimizer:
                outputs, gradients = outputs
                optimizer.record_update(joint.recorder, gradients)
        return joint.captured(outputs)

    def record(module: torch.nn.Module, args: Any, dynamic_shapes: Any) -> Captured:
        joint = JointTrace(module, args, {}, dynamic_shapes, options)
        with joint.recording() as call:
            outputs = locations.run(module.forward, *call)
        return joint.captured(outputs)

    route = python_state.Route(trace, record, step, [each for each in parameters.values() if each.requires_grad])
    return python_state.capture(model, example, route)


def _differentiate(
    model: torch.nn.Module, names: Sequence[str], /, *args: Any, **kwargs: Any
) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """The loss, and the gradient of each of these parameters that has one."""
    parameters = dict(model.named_parameters())
    trained, had = [parameters[name] for name in names], _buffer_names(model)
    python_state.require_known(output := model(*args, **kwargs))
    if changed := had ^ _buffer_names(model):
        raise UnsupportedError(f"the model adds or removes the buffer {min(changed)}; call it once before importing")
    loss = _loss_in(output)
    if not (trained and loss.requires_grad):
        raise UnsupportedError("the loss depends on no parameter that requires a gradient")
    if any(each.grad is not None for each in trained):
        raise UnsupportedError("the model calls backward() itself, or sets a `.grad`; let it return the loss")
    with internals.without_autocast():
        gradients = torch.autograd.grad(loss, trained, allow_unused=True)
    found = {name: gradient for name, gradient in zip(names, gradients) if gradient is not None}
    if sparse := [name for name, gradient in found.items() if gradient.layout != torch.strided]:
        raise UnsupportedError(f"the gradient of {sparse[0]} is sparse, as no StableHLO tensor is; use sparse=False")
    return loss, found


def _buffer_names(model: torch.nn.Module) -> set[str]:
    return {name for name, _ in model.named_buffers(remove_duplicate=False)}


class JointTrace:
    def __init__(
        self, model: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], shapes: Any, options: Options
    ) -> None:
        self.model, self.options = model, options
        self.may_fix_sizes = any(dim is Dim.AUTO for dim in leaves(shapes))
        self.call = capture_call(model.forward, args, kwargs, shapes)
        self.tracer = Tracer(self.call.facts.examples, self.call.facts.ranges, stays_whole=lambda op: True)
        self.recorder = JointRecorder(self.tracer, model)

    @contextlib.contextmanager
    def recording(self) -> Iterator[tuple[list[Any], dict[str, Any]]]:
        """Gives the args and the kwargs to call the model with."""
        named = [op for op in self.options.named_ops() if schemas.is_composite(op)]
        # Where an option names a part of a product, such as `bmm`, both passes are to hold the parts that eager runs.
        detours = Lowerings(self.options, self.call.facts).detours - {*named}
        kernels = {op: functools.partial(self.recorder.keep_whole, op) for op in named}
        kernels |= {op: functools.partial(self.recorder.note_view_or_copy, op) for op in VIEW_OR_COPY - {*named}}
        kernels |= {op: kernel for op, kernel in products.KERNELS.items() if op not in detours}
        # A GPU's fused attention kernels save state that only they can read.
        on_gpu = any(parameter.is_cuda for parameter in self.model.parameters())
        attention = sdpa_kernel(SDPBackend.MATH) if on_gpu else contextlib.nullcontext()
        try:
            with autograd.tracing(self.tracer.sandbox), autograd.above_autograd(kernels), attention, self.recorder:
                lend_fake_weights(self.model, self.recorder)
                with fidelity.as_in_eager(), self.tracer.decisions.watching():
                    yield self._arguments()
        except Error:
            raise
        except Exception as error:
            raise UnsupportedError(
                f"the model and its gradient cannot be traced: {type(error).__name__}: {error}{_where(error)}"
            ) from error

    def _arguments(self) -> tuple[list[Any], dict[str, Any]]:
        structure = self.call.structure
        given = [*structure.nested([self.recorder.stand_in(source) for source in self.call.sources]).items()]
        return [argument for _, argument in given[: structure.positional]], dict(given[structure.positional :])

    def captured(self, outputs: Any) -> Captured:
        graph, sources = self.recorder.graph, []
        flat, tree = pytree.tree_flatten(outputs)
        for condition in autograd.assumptions_on_data(self.tracer.sandbox):
            graph.call_function(torch.ops.aten._assert_scalar.default, (condition, f"expected {condition}"))
        graph.output([self.recorder.reference(leaf) for leaf in flat])
        for node in graph.nodes:
            if any(map(sizes.is_symbolic, leaves((node.args, node.kwargs)))):
                node.args, node.kwargs = map_leaves(self._replaced, (node.args, node.kwargs))
        for node, source in self.recorder.sources.items():
            if source.role is Role.CONSTANT and not node.users:
                graph.erase_node(node)
            elif source.role is Role.CONSTANT and source.example.grad_fn is not None:
                raise UnsupportedError(
                    f"{source.name} was computed from parameters before the call; do that in forward"
                )
            else:
                sources.append(source._replace(example=node.meta["val"]) if source.is_input else source)
        structure = replace(self.call.structure, outputs=tree)
        return Captured(graph, sources, structure, self._facts(), model=self.model, shows_contiguous=True)

    def _facts(self) -> SizeFacts:
        """What the call said about sizes, and all that the forward and backward passes have assumed since."""
        facts, sandbox = self.call.facts, self.tracer.sandbox

        guards, names = [*facts.guards, *self.tracer.new_guards()], dict(facts.names)
        for symbol in facts.examples:
            if (size := self._replaced(symbol)) == symbol:
                continue
            if isinstance(size, int) and (symbol in names or not self.may_fix_sizes):
                raise UnsupportedError(
                    f"{names.get(symbol, 'a size')} was declared dynamic, but the model or its gradient needs it to be "
                    f"{size}. Leave it out of dynamic_shapes, or use Dim.AUTO"
                )
            if symbol in names and size.is_Symbol:
                names.setdefault(size, names[symbol])
            if symbol in facts.declared:
                low, high = facts.ranges[symbol]
                guards += [size >= (low or 0)] + ([] if high is None else [size <= high])
        ranges = internals.ranges_of(sandbox.env.var_to_range) | facts.ranges
        guards, decisions = list(map(self._replaced, guards)), self.tracer.decisions.taken()
        return replace(facts, ranges=ranges, names=names, guards=guards, decisions=decisions)

    def _replaced(self, size: Any) -> Any:
        """A size or a condition, without the symbols that the trace has since found equal to something else."""
        if not sizes.is_symbolic(size):
            return size
        return sizes.substituted(
            size, {symbol: internals.expression(self.tracer.sandbox.number(symbol)) for symbol in size.free_symbols}
        )


def _loss_in(output: Any) -> torch.Tensor:
    """The output itself, or its field `loss`, as in `transformers`."""
    loss = output.get("loss", output) if isinstance(output, Mapping) else getattr(output, "loss", output)
    if isinstance(loss, torch.Tensor) and loss.is_floating_point() and all(size == 1 for size in loss.shape):
        return loss
    found = (
        f"a {loss.dtype} tensor of shape {list(loss.shape)}" if torch.is_tensor(loss) else f"a {type(loss).__name__}"
    )
    raise UnsupportedError(f"the model must return a scalar loss, or an output with a field `loss`, but gave {found}")


def _where(error: Exception) -> str:
    frame = locations.last_users_frame(error)
    return f"\n  at {frame.filename}:{frame.lineno}\n    {frame.line}" if frame else ""
