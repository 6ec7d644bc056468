"""Lowerings whose form is promised. Each has a golden file, beside this one, and assertions on its ops."""

import pytest
import torch
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx

import fxhlo

aten, prims = torch.ops.aten, torch.ops.prims

RESHAPES = ("reshape", "dynamic_reshape")
BROADCASTS = ("broadcast_in_dim", "dynamic_broadcast_in_dim")
IOTAS = ("iota", "dynamic_iota")
SLICES = ("slice", "pad", "dynamic_pad")  # a slice of dynamic size is a negative padding
GATHERS = ("gather", "dynamic_gather")


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


class Lowered:
    def __init__(self, program):
        self.text = program.text()
        self.ops = {
            name.removeprefix("stablehlo."): count
            for name, count in program.op_counts().items()
            if not name.startswith("func.") and name != "stablehlo.return"
        }

    def count(self, *names):
        return sum(self.ops.get(name, 0) for name in names)

    def lines(self, names, element):
        """The ops of these kinds on the data, as against those that compute sizes or indices."""
        ops = tuple(f"stablehlo.{name}{end}" for name in names for end in ' "')
        return [line for line in self.text.splitlines() if any(op in line for op in ops) and f"{element}>" in line]


@pytest.fixture
def lower(golden):
    """Export `function` on the first call's arguments, and hold it to its golden file on every call."""

    def run(name, function, *calls, dynamic=None):
        return Lowered(golden(name, Function(function), calls, dynamic_shapes=dynamic and (dynamic,)))

    return run


def randn(*shapes):
    return tuple(torch.randn(shape) for shape in shapes)


def test_a_literal_that_the_model_writes_to_is_fresh_on_every_call(lower):
    def accumulate(x):
        total = torch.tensor([1.0, 2.0, 3.0])
        total.add_(x)
        return total

    x = torch.randn(3)
    assert lower("lift_fresh_copy", accumulate, (x,), (x,), (-x,)).ops == {"constant": 1, "add": 1}


def test_to_copy(lower):
    def cast(x):
        return aten._to_copy(x, dtype=torch.int64), aten._to_copy(x, dtype=torch.float16), aten._to_copy(x)

    assert lower("to_copy", cast, (10 * torch.randn(2, 3),)).count("convert") == 2


def test_nll_loss_backward(lower):
    def backward(gradient, scores, target, weight, total):
        return aten.nll_loss_backward(gradient, scores, target, weight, 1, -100, total)

    target = torch.tensor([2, -100, 0, 4])
    lowered = lower("nll_loss_backward", backward, (*randn((), (4, 5)), target, torch.rand(5), torch.tensor(3.0)))
    assert lowered.count("divide") == 1 and lowered.count("while") == 0


def test_log_softmax_backward(lower):
    def backward(gradient, output):
        return aten._log_softmax_backward_data(gradient, output, 1, torch.float32)

    lowered = lower("log_softmax_backward", backward, (torch.randn(3, 5), torch.randn(3, 5).log_softmax(1)))
    assert [lowered.count(name) for name in ("exponential", "reduce", "multiply", "subtract")] == [1, 1, 1, 1]


@pytest.mark.parametrize(("name", "flip"), [("flip", lambda x: x.flip(0, -1)), ("rev", lambda x: prims.rev(x, [0, 2]))])
def test_flip_is_one_reverse(lower, name, flip):
    assert lower(name, flip, randn((2, 3, 4))).ops == {"reverse": 1}


def test_dynamic_flip_is_one_reverse(lower):
    calls = randn((2, 3)), randn((5, 3)), randn((1, 3))
    assert lower("flip_dynamic", lambda x: x.flip(0), *calls, dynamic=({0: Dim("n")},)).ops == {"reverse": 1}


@pytest.mark.parametrize(("name", "triangle"), [("tril", lambda x: x.tril(-1)), ("triu", lambda x: x.triu(2))])
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_triangles_store_no_mask(lower, name, triangle, dynamic):
    if dynamic:
        calls = randn((2, 4, 5)), randn((2, 7, 3)), randn((2, 2, 9))
        lowered = lower(f"{name}_dynamic", triangle, *calls, dynamic=({1: Dim("rows"), 2: Dim("columns")},))
    else:
        lowered = lower(name, triangle, randn((2, 4, 5)))
    assert (lowered.count(*IOTAS), lowered.count("compare"), lowered.count("select")) == (2, 1, 1)
    assert lowered.lines(["constant"], "i1") == [] and "dense<[[" not in lowered.text


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=["f32", "f16"])
def test_rsqrt_stays_whole(lower, dtype):
    lowered = lower(f"rsqrt_f{dtype.itemsize * 8}", torch.rsqrt, (torch.tensor([0, 1e-4, 0.3, 2, 6e4], dtype=dtype),))
    assert lowered.count("rsqrt") == 1 and lowered.ops.keys() <= {"rsqrt", "convert"}


def embedding(table, ids):
    return torch.nn.functional.embedding(ids, table)


def lookup(rows, *shape):
    return torch.randn(rows, 4), torch.randint(rows, shape)


@pytest.mark.parametrize("shape", [(), (5,), (2, 3, 5)], ids=lambda shape: f"rank{len(shape)}")
def test_embedding_is_one_gather(lower, shape):
    assert lower(f"embedding_rank{len(shape)}", embedding, lookup(10, *shape)).ops == {"gather": 1}


def test_dynamic_embedding_is_one_gather(lower):
    calls = lookup(10, 2, 3), lookup(7, 5, 8), lookup(20, 1, 4)
    shapes = {0: Dim("rows")}, {0: Dim("batch"), 1: Dim("length")}
    assert lower("embedding_dynamic", embedding, *calls, dynamic=shapes).ops == {"gather": 1}


def test_split_is_slices(lower):
    assert lower("split_with_sizes", lambda x: x.split([1, 2, 4], dim=-1), randn((3, 7))).ops == {"slice": 3}


def test_dynamic_split_is_slices(lower):
    def split(x):
        return x.split([2, x.shape[1] - 3, 1], dim=1)

    calls = randn((3, 7)), randn((2, 12)), randn((6, 5))
    lowered = lower("split_with_sizes_dynamic", split, *calls, dynamic=({0: Dim("batch"), 1: Dim("length", min=5)},))
    assert lowered.count(*SLICES) == 3 and lowered.count(*GATHERS) == 0
    assert lowered.lines(RESHAPES, "f32") == []


# name: (equation, shapes, dot_generals)
EINSUMS = {
    "batched": ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)], 1),
    "transposed": ("abcd,dbe->ecab", [(2, 3, 4, 5), (5, 3, 6)], 1),
    "ellipsis": ("...ij,...jk->...ik", [(2, 3, 4, 5), (3, 5, 6)], 1),
    "repeated": ("iij,jk->ik", [(3, 3, 4), (4, 2)], 1),
    "trace": ("bii->b", [(2, 4, 4)], 0),
    "broadcast": ("bij,bjk->bik", [(1, 3, 4), (5, 1, 2)], 1),
    "implicit": ("kj,ji", [(2, 3), (3, 4)], 1),
    "reduced": ("ijx,jk->k", [(2, 3, 5), (3, 4)], 1),
    "three": ("bi,oij,bj->bo", [(2, 3), (5, 3, 4), (2, 4)], 2),
    "four": ("ab,bc,cd,de->ae", [(2, 3), (3, 4), (4, 5), (5, 2)], 3),
}


@pytest.mark.parametrize("name", EINSUMS)
def test_einsum_stays_whole(lower, name):
    equation, shapes, products = EINSUMS[name]
    lowered = lower(f"einsum_{name}", lambda *operands: torch.einsum(equation, *operands), randn(*shapes))
    assert lowered.count("dot_general") == products and lowered.count(*RESHAPES) == 0


def test_dynamic_einsum_stays_whole(lower):
    def scores(query, key):
        return torch.einsum("bqhd,bkhd->bhqk", query, key)

    calls = [randn((batch, queries, 2, 4), (batch, keys, 2, 4)) for batch, queries, keys in [(2, 3, 5), (4, 7, 2)]]
    batch = Dim("batch")
    shapes = {0: batch, 1: Dim("queries")}, {0: batch, 1: Dim("keys")}
    assert lower("einsum_dynamic", scores, *calls, dynamic=shapes).ops == {"dot_general": 1}


def test_expand_is_one_broadcast(lower):
    assert lower("expand", lambda x: x.expand(2, 3, -1, 5), randn((4, 1))).ops == {"broadcast_in_dim": 1}


def test_dynamic_expand_is_one_broadcast(lower):
    def expand(x, like):
        return x.expand(like.shape[0], -1, like.shape[1])

    calls = randn((4, 1), (2, 3)), randn((7, 1), (5, 2)), randn((1, 1), (3, 6))
    lowered = lower("expand_dynamic", expand, *calls, dynamic=({0: Dim("n")}, {0: Dim("batch"), 1: Dim("width")}))
    assert len(lowered.lines(BROADCASTS, "f32")) == 1 and lowered.lines(RESHAPES, "f32") == []


def test_a_graph_without_placeholder_metadata_imports(golden):
    def expand(x):
        return x.expand(3, -1, 4)

    args = randn((2, 1))
    graph = torch.fx.Transformer(make_fx(expand)(*args)).transform()
    assert all("val" not in node.meta for node in graph.graph.find_nodes(op="placeholder"))
    program = fxhlo.import_graph(graph, args)
    assert program.text() == golden("expand_transformed", graph, [args]).text()
    torch.testing.assert_close(program(*args), expand(*args))
    assert Lowered(program).ops == {"broadcast_in_dim": 1}
