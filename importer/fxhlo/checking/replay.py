"""Runs part of a prepared graph in eager PyTorch, a node at a time, keeping only the values that are still needed."""

import functools
import math
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Graph, GraphModule, Node

from fxhlo import passes
from fxhlo.capture import graphs
from fxhlo.capture.graphs import leaves, map_leaves
from fxhlo.checking import kinds
from fxhlo.checking.compare import is_inexact, wide_dtype
from fxhlo.options.lowerings import Lowerings
from fxhlo_maps import hlo, schemas
from fxhlo_maps.hlo import TensorType, sizes
from fxhlo_maps.hlo.dtypes import NARROWER

aten = torch.ops.aten

# The significant bits that such hardware keeps of a product's float32 operands.
PRECISIONS = {"tf32": 11, "bfloat16": 8}
# What these mean depends on the dtype, so float64 would compute something else.
_BOUND_TO_DTYPE = {aten.view.dtype, aten.view_copy.dtype, aten.nan_to_num.default, aten.nextafter.default}
_LARGEST_SHAKEN_WEIGHT = 2**22

Sizes = dict[sympy.Symbol, Any]
BodyWatcher = Callable[[Graph, Sequence[Any]], None]


@dataclass(frozen=True)
class Eager:
    """What all the replays of one program share."""

    lowerings: Lowerings
    products: Collection[str] = ()  # the nodes whose lowering has a matrix product or a convolution
    precision: str | None = None
    drawing: set[Node] = field(default_factory=set)  # the nodes that were seen to draw random numbers
    bodies: dict[GraphModule, Graph] = field(default_factory=dict)

    def stored(self, dtype: torch.dtype) -> torch.dtype:
        return NARROWER.get(dtype, dtype) if self.lowerings.options.bundle.narrow else dtype


class Exactly(NamedTuple):
    """Has a replay compute in float64. A `shake` adds that many rounding errors to each op's inputs."""

    shake: int = 0
    seed: int = 0


@dataclass
class Step:
    """One op as eager ran it."""

    node: Node
    inputs: dict[Node, Any]
    # The node's own result and, if that is several, each `getitem` of it that is used.
    results: dict[Node, Any]
    draws: bool  # random numbers

    @property
    def tensors(self) -> dict[Node, torch.Tensor]:
        return {node: value for node, value in self.results.items() if isinstance(value, torch.Tensor)}

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())


def outputs_of(graph: Graph) -> list[Any]:
    return leaves(graph.output_node().args[0])


def evaluated(expression: sympy.Basic, known: Sizes) -> Any:
    number = sizes.substituted(expression, known)
    return float(number) if number in (sympy.nan, sympy.oo, -sympy.oo) else number


class Replay:
    """Computes what is `wanted` from the `given` values, which win over those that an op gives."""

    def __init__(
        self,
        eager: Eager,
        given: Mapping[Node, Any],
        wanted: Sequence[Any],
        known: Sizes,
        exactly: Exactly | None = None,
        is_body: bool = False,
    ) -> None:
        self.eager, self.given, self.wanted, self.exactly, self.is_body = eager, given, wanted, exactly, is_body
        self.sizes = dict(known)
        self.values: dict[Node, Any] = {}
        self._kept = {leaf for leaf in wanted if isinstance(leaf, Node)}
        self._needed, pending = set(self._kept), list(self._kept)
        while pending:
            node = pending.pop()
            new = set() if node in given else {*node.all_input_nodes} - self._needed
            self._needed |= new
            pending += new
        for node in filter(given.__contains__, self._needed):
            self._keep(node, given[node])
        self._order = sorted(node for node in self._needed if node not in given and not kinds.is_item(node))
        self._last_use = {source: node for node in self._order for source in node.all_input_nodes}

    def learn_sizes(self) -> None:
        """From all that is given, needed or not."""
        for node, value in self.given.items():
            self._keep(node, value)

    def steps(self) -> Iterator[Step]:
        for node in self._order:
            if node.op == "get_attr":
                self.values[node] = graphs.attribute(node)
                continue
            inputs = {source: self.values[source] for source in node.all_input_nodes}
            results = self._items(node, self._seeded(node, inputs))
            for each, value in results.items():
                if each not in self.given and (each in self._kept or not isinstance(value, list | tuple)):
                    self._keep(each, value)
            for source in inputs:
                if self._last_use[source] is node and source not in self._kept:
                    del self.values[source]
            yield Step(node, inputs, results, node in self.eager.drawing)

    def finish(self) -> list[Any]:
        for _ in self.steps():
            pass
        return self.outputs()

    def outputs(self) -> list[Any]:
        """Call this after the last step."""
        return self._arguments(list(self.wanted), self.values)

    def _items(self, node: Node, result: Any) -> dict[Node, Any]:
        found = {node: result}
        for user in node.users:
            if kinds.is_item(user) and user in self._needed:
                found |= self._items(user, result[user.args[1]])
        return found

    def _seeded(self, node: Node, inputs: Mapping[Node, Any]) -> Any:
        """A node draws the same numbers in every replay, though not in each run of a loop's body."""
        if not self.is_body:
            seed_generators(_number_of(node))
        before = random_states()
        result = self.run(node, inputs)
        if not all(map(torch.equal, before, random_states())):
            self.eager.drawing.add(node)
        return result

    def run(self, node: Node, inputs: Mapping[Node, Any], watch: BodyWatcher | None = None) -> Any:
        """One op on these inputs. `watch` is told of each call of a branch or a loop body."""
        if self.exactly is None or node.target in _BOUND_TO_DTYPE or node in self.eager.drawing:
            traced = {source: _as_traced(source, x) for source, x in inputs.items()} if self.exactly else inputs
            return self._call(node, self._arguments((node.args, node.kwargs), traced), None, watch)
        if node.target is aten.embedding.default and not self.exactly.shake:  # its table may be large
            return _widened(self._call(node, self._arguments((node.args, node.kwargs), inputs), None, watch))
        terms = _terms(node, inputs)
        varied = {source: self._varied(node, terms, source, value) for source, value in inputs.items()}
        arguments = self._arguments((node.args, node.kwargs), varied)
        try:
            return self._call(node, map_leaves(_widened, arguments), self.exactly, watch)
        except RuntimeError:  # it has no float64 kernel
            return self._call(node, map_leaves(functools.partial(_widened, bits=32), arguments), None, watch)

    def _call(self, node: Node, arguments: Any, exactly: Exactly | None, watch: BodyWatcher | None) -> Any:
        def callable_body(leaf: Any) -> Any:
            return functools.partial(self._body, leaf, exactly, watch) if isinstance(leaf, GraphModule) else leaf

        args, kwargs = map_leaves(callable_body, arguments)
        if kinds.packet_of(node) is aten.view and isinstance(args[1], list | tuple):
            return args[0].reshape(args[1])  # without its in-place ops, the graph may give other strides
        result = _IN_PYTHON.get(node.target, node.target)(*args, **kwargs)
        return result.zero_() if kinds.is_uninitialized(node) else result

    def _varied(self, node: Node, terms: int, source: Node, value: Any) -> Any:
        """A right op gives the exact result for inputs that are a few roundings off, and more if it adds many up."""
        assert self.exactly is not None
        if not (isinstance(value, torch.Tensor) and is_inexact(value.dtype)) or schemas.returns_view(node.target):
            return value
        dtype, amount = self.eager.stored(source.meta.get("val", value).dtype), 0.0
        if self.eager.precision and node.name in self.eager.products and dtype.to_real() == torch.float32:
            bits = PRECISIONS[self.eager.precision]
            value, amount = _rounded(value, bits) if not self.exactly.shake else value, 2.0**-bits
        if not self.exactly.shake or (source.op == "placeholder" and value.numel() > _LARGEST_SHAKEN_WEIGHT):
            return value
        epsilon = torch.finfo(hlo.widened(dtype)).eps
        amount += epsilon * (max(2, math.sqrt(terms) / 4) if terms else 1)
        amount += 0 if source in self.given else torch.finfo(dtype).eps / 2
        generator = torch.Generator().manual_seed(_number_of(node) + _number_of(source) + self.exactly.seed)
        noise = torch.empty(value.shape, dtype=torch.float64).uniform_(-1, 1, generator=generator).to(value.device)
        errors = noise * amount
        if terms and value.dim() and value.numel() and source is node.all_input_nodes[0]:
            # In a sum of equal terms the roundings all go one way, and so do not cancel.
            is_level = ((value - value[..., :1]).abs() <= value.abs() / 1024).all(-1, keepdim=True)
            errors += is_level * (noise + 1) * (epsilon * terms / 8) * (value.shape[-1] > 1)
        return _widened(value) * errors.mul_(self.exactly.shake).add_(1)

    def _body(self, module: GraphModule, exactly: Exactly | None, watch: BodyWatcher | None, *inputs: Any) -> Any:
        if module not in self.eager.bodies:
            self.eager.bodies[module] = passes.prepare(module.graph, self.eager.lowerings).graph
        graph = self.eager.bodies[module]
        if watch:
            watch(graph, inputs)
        given = dict(zip(graphs.placeholders(graph), inputs, strict=True))
        replay = Replay(self.eager, given, outputs_of(graph), self.sizes, exactly, is_body=True)
        replay.learn_sizes()
        outputs = map_leaves(_widened, replay.finish()) if exactly else replay.finish()
        return tuple(outputs) if isinstance(graph.output_node().args[0], list | tuple) else outputs[0]

    def _arguments(self, nest: Any, values: Mapping[Node, Any]) -> Any:
        def value(leaf: Any) -> Any:
            if isinstance(leaf, Node):
                return values[leaf]
            return evaluated(leaf, self.sizes) if sizes.is_symbolic(leaf) else leaf

        return map_leaves(value, nest)

    def _keep(self, node: Node, value: Any) -> None:
        """Also learn the sizes that the value shows."""
        self.values[node] = value
        kind = graphs.result_type(node)
        for size, actual in zip(kind.shape, value.shape) if isinstance(kind, TensorType) else [(kind, value)]:
            if isinstance(size, sympy.Symbol):
                self.sizes[size] = actual
            elif isinstance(size, sympy.Eq) and schemas.has_schema(node.target) and size.lhs.is_Symbol:
                self.sizes.setdefault(size.lhs, int(actual))  # torch writes a truth from data as `u == 1`
            elif sizes.is_symbolic(size) and (linear := sizes.as_linear(size)):
                self.sizes[linear.symbol] = (actual - linear.offset) // linear.scale


def _while_loop(more: Callable[..., Any], step: Callable[..., Any], carried: Any, others: Any) -> tuple[Any, ...]:
    while more(*carried, *others):
        carried = step(*carried, *others)
    return tuple(carried)


def _ctc_loss(scores: torch.Tensor, targets: torch.Tensor, *others: Any, **settings: Any) -> tuple[Any, ...]:
    """Eager leaves the scores past a row's frames and states unwritten, and their width goes by the lengths' values."""
    loss, reached = aten._ctc_loss(scores, targets, *others, **settings)
    frames, lengths = (torch.as_tensor(each, device=scores.device).reshape(-1, 1, 1) for each in others[:2])
    width = 2 * targets.shape[-1] + 1 if isinstance(others[1], torch.Tensor) else reached.shape[2]
    frame, state = (torch.arange(count, device=scores.device) for count in (len(scores), width))
    reached = torch.nn.functional.pad(reached, (0, width - reached.shape[2]))
    return loss, reached.where((frame[:, None] < frames) & (state <= 2 * lengths), -math.inf)


_IN_PYTHON: dict[Any, Callable[..., Any]] = {
    aten._ctc_loss.default: _ctc_loss,
    aten._ctc_loss.Tensor: _ctc_loss,
    # Torch's own take no float among their operands.
    schemas.higher_order("cond"): lambda truth, then, otherwise, operands: (then if truth else otherwise)(*operands),
    schemas.higher_order("while_loop"): _while_loop,
}


def _number_of(node: Node) -> int:
    return zlib.crc32(node.name.encode())


def _terms(node: Node, inputs: Mapping[Node, Any]) -> int:
    """About how many numbers go into one element of the result, or 0 for an op that works element by element."""
    tensors = [each for each in inputs.values() if isinstance(each, torch.Tensor)]
    if torch.Tag.pointwise in getattr(node.target, "tags", ()) or not tensors:
        return 0
    kind = leaves(graphs.result_type(node))[0]
    results = math.prod(kind.shape) if isinstance(kind, TensorType) and sizes.is_static(kind.shape) else math.inf
    last_axes = (each.shape[-1] for each in tensors if each.dim())
    return max(1, *last_axes, int(tensors[0].numel() // max(results, 1)))


def _rounded(value: torch.Tensor, bits: int) -> torch.Tensor:
    if value.is_complex():
        return torch.complex(_rounded(value.real, bits), _rounded(value.imag, bits))
    fraction, exponent = value.double().frexp()
    return (fraction * 2**bits).round() * (exponent - bits).double().exp2()


def _as_traced(source: Node, value: Any) -> Any:
    return value.to(source.meta["val"].dtype) if kinds.is_float(source) else value


def _widened(leaf: Any, bits: int = 64) -> Any:
    if isinstance(leaf, torch.Tensor):
        return leaf.to(_widened(leaf.dtype, bits))
    if not (isinstance(leaf, torch.dtype) and is_inexact(leaf)):
        return leaf
    return wide_dtype(leaf) if bits == 64 else NARROWER[wide_dtype(leaf)]


def seed_generators(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)


def random_states() -> list[torch.Tensor]:
    return [torch.get_rng_state(), *(torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [])]
