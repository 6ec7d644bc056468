"""Captures a model's forward and backward passes as one graph.

`torch.export` keeps the ops of a forward pass, and forgets what steers autograd: `autograd.Function`s, hooks, inference
mode. So the model itself runs here, on fake tensors, and eager's own autograd differentiates it.
"""

import contextlib
import functools
import traceback
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.export import Dim
from torch.nn.attention import SDPBackend, sdpa_kernel

from fxhlo import autograd_internals as autograd
from fxhlo import torch_internals as internals
from fxhlo.capture import Captured, SizeFacts
from fxhlo.exporting import capture_model
from fxhlo.graphs import leaves, map_leaves
from fxhlo.options import Options
from fxhlo.torch_internals import pytree
from fxhlo.tracing import Tracer
from fxhlo.training import products
from fxhlo.training.recorder import JointRecorder, is_users_file, run_model
from fxhlo.training.stand_ins import with_fake_weights
from fxhlo_maps import schemas
from fxhlo_maps.errors import Error, UnsupportedError
from fxhlo_maps.hlo import sizes


class JointTrace:
    def __init__(
        self,
        model: torch.nn.Module,
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None,
        dynamic_shapes: Any,
        options: Options,
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"expected a torch.nn.Module, which holds the parameters, not a {type(model).__name__}")
        self.model, self.options = model, options
        self.may_fix_sizes = any(dim is Dim.AUTO for dim in leaves(dynamic_shapes))
        # Exporting a model that does nothing gives the inputs their names and symbols, just as `fxhlo.export` would.
        idle = functools.wraps(model.forward)(lambda *args, **kwargs: None)
        self.call = capture_model(idle, args, kwargs, dynamic_shapes)
        self.tracer = Tracer(self.call.facts.examples, self.call.facts.ranges, stays_whole=lambda op: True)
        self.recorder = JointRecorder(self.tracer, model)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        named = [op for op in self.options.named_ops() if schemas.is_composite(op)]
        kernels = {op: functools.partial(self.recorder.keep_whole, op) for op in named} | products.KERNELS
        # A GPU's fused attention kernels save state that only they can read.
        on_gpu = any(parameter.is_cuda for parameter in self.model.parameters())
        attention = sdpa_kernel(SDPBackend.MATH) if on_gpu else contextlib.nullcontext()
        try:
            with autograd.tracing(self.tracer.sandbox), autograd.above_autograd(kernels), attention, self.recorder:
                yield
        except Error:
            raise
        except Exception as error:
            raise UnsupportedError(
                f"the model and its gradient cannot be traced: {type(error).__name__}: {error}{_where(error)}"
            ) from error

    def differentiate(self, parameters: Mapping[str, torch.Tensor]) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        """The loss, and the gradient of each of these parameters that has one."""
        with with_fake_weights(self.model, self.recorder):
            inputs = iter([self.recorder.stand_in(source) for source in self.call.sources])
            structure = self.call.structure
            given = [
                (name, tree.unflatten([next(inputs) for _ in range(tree.num_leaves)]))
                for name, tree in structure.parameters.items()
            ]
            args = [argument for _, argument in given[: structure.positional]]
            loss = _loss_in(run_model(self.model, args, dict(given[structure.positional :])))
            trained = {name: self.recorder.fake_of(each) for name, each in parameters.items() if each.requires_grad}
            if not (trained and loss.requires_grad):
                raise UnsupportedError("the loss depends on no parameter that requires a gradient")
            if any(each.grad is not None for each in trained.values()):
                raise UnsupportedError("the model calls backward() itself, or sets a `.grad`; let it return the loss")
            with internals.without_autocast():
                gradients = torch.autograd.grad(loss, list(trained.values()), allow_unused=True)
        found = {name: gradient for name, gradient in zip(trained, gradients) if gradient is not None}
        if sparse := [name for name, gradient in found.items() if gradient.layout != torch.strided]:
            raise UnsupportedError(
                f"the gradient of {sparse[0]} is sparse, as no StableHLO tensor is; use sparse=False"
            )
        return loss, found

    def captured(self, outputs: Any) -> Captured:
        graph, sources = self.recorder.graph, []
        flat, tree = pytree.tree_flatten(outputs)
        for condition in autograd.assumptions_on_data(self.tracer.sandbox):
            graph.call_function(torch.ops.aten._assert_scalar.default, (condition, f"expected {condition}"))
        graph.output([self.recorder.reference(tensor) for tensor in flat])
        for node in graph.nodes:
            if any(map(sizes.is_symbolic, leaves((node.args, node.kwargs)))):
                node.args, node.kwargs = map_leaves(self._settled, (node.args, node.kwargs))
        for node, source in self.recorder.sources.items():
            if source.role == "constant" and not node.users:
                graph.erase_node(node)
            elif source.role == "constant" and source.example.grad_fn is not None:
                raise UnsupportedError(
                    f"{source.name} was computed from parameters before the call; do that in forward"
                )
            else:
                sources.append(source._replace(example=node.meta["val"]) if source.role == "input" else source)
        return Captured(graph, sources, replace(self.call.structure, outputs=tree), self._facts(), model=self.model)

    def _facts(self) -> SizeFacts:
        """What the call said about sizes, and all that the forward and backward passes have assumed since."""
        facts, sandbox = self.call.facts, self.tracer.sandbox

        guards, names = [*facts.guards, *self.tracer.new_guards()], dict(facts.names)
        for symbol in facts.examples:
            if (size := self._settled(symbol)) == symbol:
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
        return replace(facts, ranges=ranges, names=names, guards=list(map(self._settled, guards)))

    def _settled(self, size: Any) -> Any:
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
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users_file(frame.filename)]
    return f"\n  at {frames[-1].filename}:{frames[-1].lineno}\n    {frames[-1].line}" if frames else ""
