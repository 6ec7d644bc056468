"""Choosing rules and decompositions, the ways in, locations, and what cannot be lowered."""

import io
import runpy

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import fxhlo
from fxhlo.transforms import modules
from fxhlo_maps import hlo
from support import assert_matches_eager, assert_same

aten = torch.ops.aten


@torch.library.custom_op("lowering_test::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.detach().numpy() * 3)


@torch.library.custom_op("lowering_test::halve", mutates_args=())
def halve(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.detach().numpy() / 2)


@torch.library.custom_op("lowering_test::bump", mutates_args=["counter"])
def bump(x: torch.Tensor, counter: torch.Tensor) -> None:
    counter += x


for custom in (triple, halve):
    custom.register_fake(torch.empty_like)
custom_ops = torch.ops.lowering_test


class Inner(nn.Module):
    def forward(self, x):
        return triple(x) + 1


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(Inner(), Inner())

    def forward(self, x):
        return halve(self.blocks(x))


def test_one_error_lists_every_unsupported_op():
    with pytest.raises(fxhlo.UnsupportedError) as raised:
        fxhlo.export(Outer(), (torch.ones(2),))
    line = Inner.forward.__code__.co_firstlineno + 1
    for part in (
        "lowering_test.triple.default (2 nodes)",
        "lowering_test.halve.default (1 node)",
        f"in blocks.1, at {__file__}:{line}",
        "return triple(x) + 1",
        "decompositions={op: function}",
    ):
        assert part in str(raised.value)


def test_user_decompositions_and_rules():
    options = dict(decompositions={custom_ops.triple: lambda x: x + x + x}, rules={custom_ops.halve: lambda x: x * 0.5})
    assert_matches_eager(Outer(), (torch.randn(2),), options=options)


def test_decomposition_of_an_op_that_writes():
    def model(x, counter):
        bump(x, counter[1:])
        return counter * 2

    call = (torch.randn(2), torch.randn(3))
    assert_matches_eager(model, call)
    table = {custom_ops.bump.default: lambda x, counter: counter.add_(x)}
    assert_matches_eager(model, call, options=dict(decompositions=table))


def test_what_the_user_gives_wins_for_that_import_only():
    x = torch.randn(3)
    assert_same(fxhlo.export(torch.sin, (x,), rules={aten.sin.default: hlo.cos})(x), x.cos())
    assert_same(fxhlo.export(torch.sin, (x,), decompositions={aten.sin: lambda x: x.sin() + 1})(x), x.sin() + 1)
    assert_same(fxhlo.export(nn.Softmax(0), (x,), decompositions={aten._softmax: lambda x, *_: -x})(x), -x)
    assert_same(fxhlo.export(torch.sin, (x,))(x), x.sin())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(rules={aten.sin: lambda x: x.to(torch.float64)}), r"gave float64\[3\], where torch gives float32\[3\]"),
        (dict(decompositions={aten.sin: lambda x: x[1:]}), r"gave float32\[2\], where torch gives float32\[3\]"),
        (dict(decompositions={aten.sin: lambda x: x.add_(1)}), "writes to one of its arguments"),
        (dict(decompositions={aten.sin: lambda x: 1 / 0}), "ZeroDivisionError"),
    ],
)
def test_a_faulty_lowering_is_refused(options, message):
    with pytest.raises(fxhlo.UnsupportedError, match=message):
        fxhlo.export(torch.sin, (torch.ones(3),), **options)


def test_an_argument_that_a_rule_does_not_take_is_not_ignored():
    with pytest.raises(fxhlo.UnsupportedError, match="alpha=2"):
        fxhlo.export(lambda x: x.add(x, alpha=2), (torch.ones(3),), rules={aten.add.Tensor: lambda x, y: x + y})


def test_each_distinct_call_is_decomposed_once_and_the_graph_is_not_retraced(monkeypatch):
    exported = torch.export.export(nn.Sequential(*(Inner() for _ in range(6))), (torch.ones(2),))
    before, traced = str(exported), []
    monkeypatch.delattr(type(exported), "run_decompositions")
    fxhlo.import_program(exported, decompositions={custom_ops.triple: lambda x: traced.append(x) or x * 3})
    assert len(traced) == 1
    assert str(exported) == before


def test_odd_paths_and_module_names_stay_text(tmp_path):
    path = tmp_path / 'mo"del\\ é\n%d.py'
    path.write_text(
        "import torch\nclass Block(torch.nn.Module):\n    def forward(self, x):\n        return x.sin() * self.w"
    )
    block = runpy.run_path(str(path))["Block"]()
    block.w = nn.Parameter(torch.ones(2))
    model = nn.Sequential()
    model.add_module("schicht_größe", block)
    text = assert_matches_eager(model, (torch.randn(2),)).text(locations=True)
    parsed = modules.parse(text)
    sine = next(op for op in modules.main_of(parsed).regions[0].blocks[0] if op.name == "stablehlo.sine")
    assert sine.location.name_str == "schicht_größe"
    assert (sine.location.child_loc.child_loc.filename, sine.location.child_loc.child_loc.start_line) == (str(path), 4)


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.Linear(3, 4), nn.BatchNorm1d(4)

    def forward(self, x, y):
        return self.norm(self.layer(x)).relu_() + y, x.sum(0) * torch.tensor([1.0, 2.0, 3.0])


def dynamo_graph(model, args, **settings):
    found = []
    torch.compile(model, backend=lambda graph, inputs: found.append((graph, inputs)) or graph, **settings)(*args)
    torch.compiler.reset()
    return found[0]


@pytest.mark.parametrize("tracer", ["make_fx", "symbolic_trace", "transformed", "unlifted"])
def test_import_graph(tracer):
    model, args = Small().eval(), (torch.randn(2, 3), torch.randn(4))
    graph = {
        "make_fx": lambda: make_fx(model)(*args),
        "symbolic_trace": lambda: torch.fx.symbolic_trace(model),
        "transformed": lambda: torch.fx.Transformer(make_fx(model)(*args)).transform(),
        "unlifted": lambda: torch.export.export(model, args).module(),
    }[tracer]()
    others = torch.randn(2, 3), torch.randn(4)
    assert_same(list(fxhlo.import_graph(graph, args)(*others)), list(model(*others)))


def test_import_graph_keeps_symbolic_sizes_and_nested_inputs():
    def function(pair):
        return {"sum": pair["a"].cumsum(0) + pair["b"].shape[0]}

    example, other = ({"a": torch.randn(n, 2), "b": torch.randn(n + 3)} for n in (3, 7))
    graph = make_fx(function, tracing_mode="symbolic")(example)
    assert_same(fxhlo.import_graph(graph, (example,))(other), function(other))


def test_import_graph_from_dynamo():
    def function(x):
        return torch.nn.functional.gelu(x).sum(0) * x.shape[0]

    x, longer = torch.randn(3), torch.randn(5)
    assert_same(fxhlo.import_graph(*dynamo_graph(function, (x,)))(x), (function(x),))
    assert_same(fxhlo.import_graph(*dynamo_graph(function, (x,), dynamic=True))(5, longer), (function(longer),))


@pytest.mark.parametrize("form", ["strict", "core_aten", "saved"])
def test_forms_of_exported_program_carry_state_alike(form):
    model, args = Small().train(), (torch.randn(5, 3), torch.randn(4))
    exported = torch.export.export(model, args, strict=form == "strict")
    if form == "core_aten":
        exported = exported.run_decompositions()
    if form == "saved":
        torch.export.save(exported, buffer := io.BytesIO())
        exported = torch.export.load(io.BytesIO(buffer.getvalue()))
    program = fxhlo.import_program(exported)
    for _ in range(2):
        assert_same(program(*args), model(*args))
    torch.testing.assert_close(program.weights, model.state_dict())
