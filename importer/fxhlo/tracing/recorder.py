"""Records a model's ops, those of a backward pass too, each with the module and the line that it comes from."""

from collections import Counter
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch.fx import Node

from fxhlo.adapters import autograd, storage
from fxhlo.adapters import torch_internals as internals
from fxhlo.capture import Source, locations
from fxhlo.capture.graphs import leaves, map_leaves, type_of
from fxhlo.capture.tracing import Recorder, Tracer
from fxhlo.passes.strides import may_choose
from fxhlo.signature import Role
from fxhlo_maps import schemas
from fxhlo_maps.errors import UnsupportedError
from fxhlo_maps.schemas import Op

aten = torch.ops.aten

_LITERALS = (aten.lift_fresh.default, aten.lift_fresh_copy.default)


class ModelRecorder(Recorder):
    """Sits below autograd, so it sees what eager's kernels would see. Where autograd is off, it sees composite ops."""

    supports_higher_order_operators = True  # so that they get here, to be refused by name

    def __init__(self, tracer: Tracer, model: torch.nn.Module, has_autograd: bool) -> None:
        super().__init__(tracer)
        self.has_autograd = has_autograd
        self.sources: dict[Node, Source] = {}
        self._fakes: dict[int, torch.Tensor] = {}
        self._paths = {id(module): path for path, module in model.named_modules()}
        self._module_calls: dict[FrameType, tuple[str, tuple[str, str]] | None] = {}
        self._call_counts: Counter[str] = Counter()
        self._forward_meta: dict[int, dict[str, Any]] = {}

    @property
    def is_replaying(self) -> bool:
        """Whether the ops that come now are in the graph already."""
        return False

    def stand_in(self, source: Source) -> Any:
        """Add a placeholder, and give the fake tensor or the number that the model is to see for it."""
        example, fake = source.example, None
        is_tensor = isinstance(example, torch.Tensor)
        if is_tensor and example.layout != torch.strided:
            raise UnsupportedError(f"{source.name}: StableHLO has no type for a {example.layout} tensor")
        with (
            self.graph.inserting_after(next(reversed(self.sources))) if self.sources else self.graph.inserting_before()
        ):
            node = self.graph.placeholder("x")
        if not is_tensor:
            node.meta["val"] = fake = self.tracer.fake(type_of(example))
        elif (fake := self._fakes.get(storage.identity(example))) is not None:
            node.meta["val"] = fake  # a tied weight
        else:
            with autograd.unrecorded():
                self._fakes[storage.identity(example)] = fake = self._fake_like(example)
                if source.role is Role.PARAMETER:
                    autograd.make_parameter(fake, example.requires_grad)
            self.track(fake, node)
        self.sources[node] = source
        return fake

    def _fake_like(self, tensor: torch.Tensor) -> torch.Tensor:
        order = sorted(range(tensor.dim()), key=lambda axis: -internals.example_value(tensor.stride(axis)))
        shape = [self.tracer.fake(size) for size in type_of(tensor).shape]
        return torch.empty_permuted(shape, order, dtype=tensor.dtype, device="cpu" if tensor.is_meta else tensor.device)

    def fake_of(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._fakes[storage.identity(tensor)]

    def track(self, result: Any, node: Node) -> None:
        super().track(result, node)
        if node.op == "call_function":
            node.meta |= self._origin()

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not schemas.has_schema(op):
            raise UnsupportedError(f"{op.__name__} cannot be traced here; use torch.where or a Python loop")
        if op in _LITERALS:  # it may lie in a NumPy array, which can change
            with autograd.unset_fake_temporarily():
                args = (args[0].clone(),)
        else:
            args, kwargs = map_leaves(self.without_data, (args, kwargs))
        if _draws(op) and autograd.step_being_differentiated() is not None:
            raise UnsupportedError(
                f"the backward pass draws random numbers ({op}), as gradient checkpointing does to repeat a dropout. "
                "They would differ from the forward pass's, so turn checkpointing off"
            )
        return super().__torch_dispatch__(op, types, args, kwargs)

    def without_data(self, leaf: Any) -> Any:
        """A tensor that the model finds outside itself, in a global or a closure, becomes a constant."""
        if not isinstance(leaf, torch.Tensor) or isinstance(leaf, internals.FakeTensor):
            return leaf
        if storage.identity(leaf) not in self._fakes:
            return self.stand_in(Source(f"constant{len(self.sources)}", Role.CONSTANT, leaf))
        if leaf.requires_grad and self.has_autograd:
            source = next(source for source in self.sources.values() if source.example is leaf)
            if source.role is Role.PARAMETER:
                raise UnsupportedError(
                    f"the model reaches {source.name} through a closure or a global; read it from its module instead"
                )
        return self.fake_of(leaf)

    def keep_whole(self, op: Op, *args: Any, **kwargs: Any) -> Any:
        """Run a composite op's parts, for autograd to see, but let the graph take its result from the op itself."""
        if self.is_replaying:
            return op.decompose(*args, **kwargs)
        last = next(iter(reversed(self.graph.nodes)))
        references = map_leaves(self.reference, map_leaves(self.without_data, (args, kwargs)))
        result = op.decompose(*args, **kwargs)
        draws = any(_draws(node.target) for node in _nodes_after(last))
        if draws or schemas.writes(op) or schemas.updates_statistics(op, args, kwargs):
            raise UnsupportedError(
                f"an option names {op}, but here it draws random numbers or writes to an argument, so it cannot be "
                "kept whole beside its gradient"
            )
        if any(isinstance(leaf, torch.Tensor) for leaf in leaves(result)):
            self.track(result, self.graph.call_function(op, *references))
        return result

    def note_view_or_copy(self, op: Op, *args: Any, **kwargs: Any) -> Any:
        """The parts of such an op no longer show that strides chose them, so the forward pass keeps the op itself."""
        if autograd.step_being_differentiated() is None and locations.traced_frames() and may_choose(op, args, kwargs):
            return self.keep_whole(op, *args, **kwargs)
        return op.decompose(*args, **kwargs)

    def _origin(self) -> dict[str, Any]:
        """An op of the backward pass is blamed on the line whose gradient it computes."""
        if (step := autograd.step_being_differentiated()) is not None:
            meta = self._forward_meta.get(step, {})
            paths = [path for path, _ in meta.get("nn_module_stack", {}).values()]
            # It belongs to no call of that module, so it has the path and not the class.
            return meta | {"nn_module_stack": {"backward": (paths[-1], "")}} if paths else meta
        frames = locations.traced_frames()
        calls = filter(None, (self._module_call(frame) for frame in reversed(frames)))
        meta = {"nn_module_stack": dict(calls)}
        if users := next((frame for frame in frames if locations.is_users_file(frame.f_code.co_filename)), None):
            meta["stack_trace"] = locations.printed(users)
        self._forward_meta.setdefault(autograd.last_autograd_step(), meta)
        return meta

    def _module_call(self, frame: FrameType) -> tuple[str, tuple[str, str]] | None:
        """The entry that `torch.export` gives a call in `nn_module_stack`."""
        if frame.f_code is not autograd.MODULE_CALL:
            return None
        if frame not in self._module_calls:
            module, self._module_calls[frame] = frame.f_locals["self"], None
            if (path := self._paths.get(id(module))) is not None:
                key = f"L__self__{path}" + (f"@{self._call_counts[path]}" if self._call_counts[path] else "")
                self._call_counts[path] += 1
                self._module_calls[frame] = key, (path, f"{type(module).__module__}.{type(module).__qualname__}")
        return self._module_calls[frame]


def _nodes_after(node: Node) -> Iterator[Node]:
    while (node := node.next).op != "root":
        yield node


def _draws(op: Op) -> bool:
    """Attention is declared random even without dropout, which its CPU kernel never has."""
    return schemas.has_schema(op) and torch.Tag.nondeterministic_seeded in op.tags and "attention" not in str(op)
