"""A user's own `Target`."""

import pytest
import torch
from torch.fx import Graph

import fxhlo
from support import assert_matches_eager

aten = torch.ops.aten


def test_a_target_bundles_options_and_the_users_own_win():
    target = fxhlo.Target(
        rules={aten.sin: lambda x: x + 1, aten.cos: lambda x: x + 2},
        decompositions={aten.tan: lambda x: x + 3},
        composites=[aten.tan],
        weights="constants",
    )
    x, bias = torch.zeros(2), torch.nn.Buffer(torch.zeros(2))

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.bias = bias

        def forward(self, x):
            return torch.stack([x.sin(), x.cos(), x.tan() + self.bias])[:, 0]

    program = fxhlo.export(Model(), (x,), target=target)
    assert program(x).tolist() == [1, 2, 3]
    assert (len(program.signature.arguments), program.op_counts()["stablehlo.composite"]) == (1, 1)
    own = {"decompositions": {aten.sin.default: lambda x: x + 4}, "rules": {aten.tan: lambda x: x + 5}}
    program = fxhlo.export(Model(), (x,), target=target, weights="arguments", **own)
    assert (program(x).tolist(), len(program.signature.arguments)) == ([4, 2, 5], 2)


def test_passes_keep_metadata_and_leave_the_callers_graph_alone():
    def rebuild_without_metadata(graph):
        new = Graph()
        new.output(new.graph_copy(graph, {}))
        for node in new.nodes:
            node.meta = {}
        return new

    def multiply_in_float64(graph):
        for node in graph.find_nodes(op="call_function", target=aten.mul.Tensor):
            with graph.inserting_before(node):
                node.update_arg(0, graph.call_function(aten.to.dtype, (node.args[0], torch.float64)))
            with graph.inserting_after(node):
                back = graph.call_function(aten.to.dtype, (node, torch.float32))
            node.replace_all_uses_with(back, lambda user, back=back: user is not back)

    seen = []

    class Model(torch.nn.Module):
        def forward(self, x):
            return x.sin() * 3

    x = torch.randn(4)
    exported = torch.export.export(Model(), (x,), dynamic_shapes=[{0: torch.export.Dim("n")}])
    before = str(exported.graph)
    passes = [rebuild_without_metadata, multiply_in_float64, lambda graph: seen.extend(graph.nodes)]
    program = fxhlo.import_program(exported, target=fxhlo.Target(passes=passes))

    assert str(exported.graph) == before
    placeholder, *calls, _ = seen
    assert placeholder.meta == next(iter(exported.graph.nodes)).meta
    assert [node.meta["val"].dtype for node in calls] == [torch.float32, torch.float64, torch.float64, torch.float32]
    assert all("x.sin() * 3" in node.meta["stack_trace"] for node in calls)
    assert "tensor<?xf64>" in program.text()
    torch.testing.assert_close(program(x[:3]), Model()(x[:3]))


def test_a_pass_may_swap_an_op():
    def swap(graph):
        for node in graph.find_nodes(op="call_function", target=aten.square.default):
            node.target, node.args = aten.mul.Tensor, node.args * 2

    program = assert_matches_eager(
        lambda x: x.square(), (torch.randn(3),), options={"target": fxhlo.Target(passes=[swap])}
    )
    assert program.op_counts() == {"stablehlo.multiply": 1}


def test_a_faulty_pass_is_named():
    def retarget(op):
        def faulty(graph):
            graph.find_nodes(op="call_function", target=aten.sin.default)[0].target = op

        return fxhlo.Target(passes=[faulty])

    x = torch.ones(2)
    with pytest.raises(fxhlo.UnsupportedError, match="the pass faulty changed .* results"):
        fxhlo.export(lambda x: x.sin(), (x,), target=retarget(aten.sum.default))
    with pytest.raises(fxhlo.UnsupportedError, match="after the pass faulty, the node sin .* is not valid"):
        fxhlo.export(lambda x: x.sin(), (x,), target=retarget(aten.mm.default))
    with pytest.raises(ValueError, match="one of cpu, narrow, tiled, not 'wide'"):
        fxhlo.export(lambda x: x.sin(), (x,), target="wide")
    with pytest.raises(TypeError, match="passes is a list of functions"):
        fxhlo.export(lambda x: x.sin(), (x,), target=fxhlo.Target(passes=print))
