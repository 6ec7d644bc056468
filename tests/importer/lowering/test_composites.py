"""Composites and custom calls: they carry their names and attributes, and what they stand for still runs."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxhlo
from support import assert_matches_eager
from training_support import Loss, assert_gradients_match

aten = torch.ops.aten


def composites(program):
    """Each composite's name, with the number of its operands."""
    found = re.findall(r'stablehlo\.composite "([^"]+)" ?([^{]*)\{', program.text())
    return [(name, operands.count("%")) for name, operands in found]


def functions(program):
    return re.findall(r"func\.func private @([^(]+)", program.text())


class Norm(nn.Module):
    def __init__(self, width, eps=0.25):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.randn(width)), eps

    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = Norm(8), nn.Linear(8, 8)

    def forward(self, x):
        heads = self.linear(self.norm(x)).unflatten(-1, (2, 4)).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True, scale=0.5)
        return x + F.gelu(mixed.transpose(1, 2).flatten(2), approximate="tanh")


PACKAGE = Norm.__module__.partition(".")[0]
NAMED = {"composites": [aten.scaled_dot_product_attention, aten.gelu, Norm, Block]}


def test_ops_and_modules_nest_and_share_their_functions():
    program = assert_matches_eager(nn.Sequential(Block(), Block(), Norm(8)), (torch.randn(2, 3, 8),), options=NAMED)
    in_main = [(f"{PACKAGE}.Block", 4), (f"{PACKAGE}.Block", 4), (f"{PACKAGE}.Norm", 2)]
    in_block = [(f"{PACKAGE}.Norm", 2), ("aten.scaled_dot_product_attention.default", 3), ("aten.gelu.default", 1)]
    assert composites(program) == in_main + in_block
    assert len(functions(program)) == 4
    text = program.text()
    assert 'composite_attributes = {approximate = "tanh"}' in text
    assert "is_causal = true, scale = 5.000000e-01 : f64" in text
    assert "composite_attributes = {eps = 2.500000e-01 : f64}" in text
    assert re.search(r'Norm" %\d+, %arg6 ', text), "the activation comes first, then the weight"


def test_unequal_bodies_do_not_share():
    model = nn.Sequential(Norm(4, 0.25), Norm(4, 0.5), Norm(4, 0.25))
    program = assert_matches_eager(model, (torch.randn(2, 4),), options={"composites": [Norm]})
    assert (len(composites(program)), len(functions(program))) == (3, 2)


def test_dynamic_shapes_and_specialising_keep_the_composites():
    model = nn.Sequential(Block(), Block())
    calls = [(torch.randn(*sizes, 8),) for sizes in [(2, 3), (1, 5)]]
    program = assert_matches_eager(model, *calls, dynamic_shapes=[{0: "batch", 1: "length"}], options=NAMED)
    partly = program.specialize(batch=1)
    fixed = partly.specialize(length=5)
    assert "?" in partly.text() and "?" not in fixed.text()
    assert sorted(composites(fixed)) == sorted(composites(fxhlo.export(model, calls[1], **NAMED)))
    assert len(functions(fixed)) == 4
    torch.testing.assert_close(fixed(*calls[1]), model(*calls[1]))


def test_one_function_serves_two_sizes_and_dynamic_attributes_are_filled_in():
    def function(x, y):
        return F.gelu(x), F.gelu(y), x.new_ones(1).expand(y.shape[0], 2)

    calls = [(torch.randn(3), torch.randn(4)), (torch.randn(6), torch.randn(5))]
    options = {"composites": [aten.gelu, aten.expand]}
    program = assert_matches_eager(function, *calls, dynamic_shapes=[{0: "m"}, {0: "n"}], options=options)
    assert len(functions(program)) == 2
    assert f"size = [{-(2**63)}, 2]" in program.text()
    fixed = program.specialize(m=6, n=5)
    assert "size = [5, 2]" in fixed.text() and ("aten.expand.default", 1) in composites(fixed)


def test_each_call_of_one_module_and_of_a_subclass_is_a_composite():
    class Kin(Norm):
        pass

    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = Kin(4)

        def forward(self, x):
            return self.norm(self.norm(x))

    model, x = Twice(), torch.randn(2, 4)
    for strict in (False, True):
        program = fxhlo.import_program(torch.export.export(model, (x,), strict=strict), composites=[Norm])
        assert composites(program) == [(f"{PACKAGE}.Norm", 2)] * 2
        torch.testing.assert_close(program(x), model(x))


def test_a_module_that_writes_and_a_view_of_what_it_wrote():
    class Halves(nn.Module):
        def forward(self, x):
            return x[:1], x * 2

    class Bump(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.zeros(()))

        def forward(self, x, view):
            self.count += 1
            return x.add_(self.count) * view

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.halves, self.bump = Halves(), Bump()

        def forward(self, x):
            view, doubled = self.halves(x)
            return self.bump(x, view) + doubled

    calls = [(torch.randn(3),), (torch.randn(3),)]
    program = assert_matches_eager(Model(), *calls, options={"composites": [Halves, Bump]})
    assert [name for name, _ in composites(program)] == [f"{PACKAGE}.Halves", f"{PACKAGE}.Bump"]


def test_randomness_checks_and_measured_sizes_cross_the_edge():
    table, ids = nn.Embedding(5, 2), torch.tensor([1, 3, 0])

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = table

        def forward(self, ids):
            return F.dropout(F.gelu(self.table(ids[ids > 0] + 1)), 0.5)

    named = fxhlo.export(Model(), (ids,), checks=True, composites=[nn.Embedding, aten.gelu, aten.dropout])
    assert len(composites(named)) == 3
    plain = fxhlo.export(Model(), (ids,))
    named.reset(seed=1), plain.reset(seed=1)
    torch.testing.assert_close(named(ids), plain(ids))
    with pytest.raises(fxhlo.Error, match="aten.embedding"):
        named(ids + 1)


def test_a_composite_in_a_branch():
    def function(x):
        return torch.cond(x.sum() > 0, lambda x: F.gelu(x), lambda x: x - 1, (x,))

    calls = [(torch.ones(3),), (torch.rand(4),), (-torch.ones(2),)]
    program = assert_matches_eager(function, *calls, dynamic_shapes=[{0: "n"}], options={"composites": [aten.gelu]})
    assert composites(program) == [("aten.gelu.default", 1)]


class Marked(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = Norm(4)

    def forward(self, x, y):
        outer = fxhlo.StableHLOCompositeBuilder("mine.outer", {"scale": 0.5, "note": 'a "b"\n', "axes": [1, 2]})
        inner = fxhlo.StableHLOCompositeBuilder("mine.inner")
        y, x = outer.mark_inputs(y, x)
        aside = x.cos()
        product = inner.mark_outputs(inner.mark_inputs(x).sin()) * y
        return outer.mark_outputs(self.norm(product)) + x + aside


@pytest.mark.parametrize("strict", [False, True])
def test_regions_marked_by_hand(strict):
    model, args = Marked(), (torch.randn(2, 4), torch.randn(2, 4))
    shapes = [{0: torch.export.Dim("n")}] * 2
    exported = torch.export.export(model, args, dynamic_shapes=shapes, strict=strict)
    program = fxhlo.import_program(exported, composites=[Norm])
    assert composites(program) == [("mine.outer", 3), ("mine.inner", 1), (f"{PACKAGE}.Norm", 2)]
    assert (
        '"mine.outer" %arg2, %arg1, %arg0 {composite_attributes = {axes = [1, 2], note = "a \\22b\\22\\0A"'
        in program.text()
    )
    assert "stablehlo.cosine" in program.text().partition("func.func private")[0]
    other = (torch.randn(5, 4), torch.randn(5, 4))
    torch.testing.assert_close(program(*other), model(*other))


def test_marks_change_no_gradient_and_an_unmarked_result_still_gets_out():
    def function(x):
        builder = fxhlo.StableHLOCompositeBuilder("mine.square")
        inside = builder.mark_inputs(x) + 1
        return builder.mark_outputs(inside * inside), inside

    x = torch.randn(3, requires_grad=True)
    torch.testing.assert_close(torch.autograd.grad(function(x)[0].sum(), x)[0], 2 * (x + 1))
    assert composites(assert_matches_eager(function, (x,))) == [("mine.square", 1)]


def test_mistakes_are_named():
    x = torch.ones(2)
    with pytest.raises(ValueError, match="needs a namespace"):
        fxhlo.StableHLOCompositeBuilder("plain")
    with pytest.raises(fxhlo.UnsupportedError, match="mine.op do not come from its marked inputs"):
        fxhlo.export(lambda x: fxhlo.StableHLOCompositeBuilder("mine.op").mark_outputs(x + 1), (x,))
    with pytest.raises(TypeError, match="composites lists ops and module classes"):
        fxhlo.export(torch.sin, (x,), composites=[F.gelu])
    for never_an_op in (F.gelu, F.silu, torch.sin, torch.Tensor.sin, nn.GELU, "aten.sin"):
        with pytest.raises(TypeError, match="decompositions maps ops, such as torch.ops.aten.sin"):
            fxhlo.export(torch.sin, (x,), decompositions={never_an_op: torch.cos})
    with pytest.raises(TypeError, match="rules maps ops"):
        fxhlo.export(torch.sin, (x,), rules=[aten.sin])
    with pytest.raises(ValueError, match="writes to an argument"):
        fxhlo.export(torch.sin, (x,), custom_calls=[aten.relu_])
    with pytest.raises(fxhlo.UnsupportedError, match="depends on data inside .* a composite"):
        fxhlo.export(lambda x: x.nonzero(), (x,), composites=[aten.nonzero])


def test_a_faulty_lowering_is_refused():
    x, line = torch.ones(2), r"test_composites\.py:\d+"
    for table in ("rules", "decompositions"):
        with pytest.raises(fxhlo.UnsupportedError, match=r"gave None, where torch gives float32\[2\]"):
            fxhlo.export(lambda x: x.sin(), (x,), **{table: {aten.sin: lambda x: None}})
    with pytest.raises(fxhlo.UnsupportedError, match=f"invalid StableHLO: 'stablehlo.popcnt' op .*{line}"):
        fxhlo.export(lambda x: x.sin(), (x,), rules={aten.sin: lambda x: fxhlo.hlo.emit("popcnt", [x], x.type)})


@torch.library.custom_op("composite_tests::bump", mutates_args=["x"])
def bump(x: torch.Tensor, by: float) -> None:
    x.add_(by)


def test_a_custom_op_that_writes_takes_a_decomposition_but_no_rule():
    def function(x):
        bump(x, 2.0)
        return x * 3

    def in_torch(x, by):
        x += by

    assert_matches_eager(function, (torch.randn(3),), options={"decompositions": {bump: in_torch}})
    with pytest.raises(ValueError, match="can only be given a decomposition"):
        fxhlo.export(function, (torch.randn(3),), rules={bump: lambda x, by: x + by})


@torch.library.custom_op("composite_tests::blend", mutates_args=())
def blend(x: torch.Tensor, y: torch.Tensor, weight: float, axes: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
    return x * weight + y, x.sum(axes)


blend.register_fake(lambda x, y, weight, axes: (torch.empty_like(x), x.sum(axes)))
BLEND = torch.ops.composite_tests.blend


def blended(x, y):
    return blend(x, y, 0.5, [1])


def test_a_custom_op_takes_a_decomposition_or_a_rule_and_can_be_a_composite():
    @fxhlo.rule(promote="weight", widen="x y weight")
    def blend_rule(x, y, weight, axes: fxhlo.hlo.Axes):
        return x * weight + y, fxhlo.hlo.reduce_sum(x, axes)

    args = (torch.randn(2, 3).bfloat16(), torch.randn(2, 3).bfloat16())
    assert_matches_eager(blended, args)
    assert "xf32>" in assert_matches_eager(blended, args, options={"rules": {BLEND: blend_rule}}).text()
    options = {"decompositions": {blend: lambda x, y, w, axes: (x * w + y, x.sum(axes))}, "composites": [blend]}
    assert composites(assert_matches_eager(blended, args, options=options)) == [("composite_tests.blend.default", 2)]
    with pytest.raises(ValueError, match="has no parameter z"):
        fxhlo.rule(widen="z")(lambda x: x)


def test_a_custom_call_has_its_attributes_and_says_what_running_it_needs():
    args = (torch.randn(2, 3), torch.randn(2, 3))
    program = fxhlo.export(blended, args, dynamic_shapes=[{0: "n"}] * 2, custom_calls=[BLEND])
    text = program.specialize(n=4).text()
    assert "stablehlo.custom_call @composite_tests.blend.default(%arg0, %arg1)" in text
    assert "backend_config = {axes = dense<1> : tensor<1xi64>, weight = 5.000000e-01 : f64}" in text
    assert "-> (tensor<4x3xf32>, tensor<4xf32>)" in text and "?" not in text
    assert program.bytecode()
    with pytest.raises(fxhlo.Error, match="custom call that this device does not implement.*composite_tests.blend"):
        program(*args)


@pytest.mark.parametrize(("package", "name"), [("__main__", "main.Norm_"), ("2d-net", "d_net.Norm_")])
def test_a_class_gets_a_name_that_stablehlo_takes(package, name):
    cls = type("Normé", (Norm,), {"__module__": package})
    assert composites(fxhlo.export(cls(2), (torch.ones(2),), composites=[cls])) == [(name, 2)]


def test_a_composite_that_gives_back_its_operand_takes_dynamic_shapes():
    def nested(x):
        return fxhlo.hlo.composite("a.outer", lambda x: fxhlo.hlo.composite("a.inner", lambda x: x, [x]), [x])[0]

    program = fxhlo.export(lambda x: x.sin(), (torch.ones(2),), dynamic_shapes=[{0: "n"}], rules={aten.sin: nested})
    assert program(torch.ones(3)).tolist() == [1, 1, 1]


def test_a_node_that_a_pass_adds_is_no_second_call_of_a_module():
    class TwoOutputs(Block):
        def forward(self, x):
            return self.linear(x), x.sin()

    program = fxhlo.export(TwoOutputs(), (torch.ones(8),), composites=[nn.Linear], target="tiled")
    assert [each for each in composites(program) if each[0] == "torch.Linear"] == [("torch.Linear", 3)]


def test_a_module_inside_a_branch_keeps_its_attributes():
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = Norm(8)

        def forward(self, x):
            return torch.cond(x.sum() > 0, lambda x: self.norm(x), torch.neg, (x,))

    program = assert_matches_eager(Branches(), (torch.rand(2, 8),), options={"composites": [Norm]})
    assert "eps = 2.500000e-01" in program.text()


def test_attributes_that_are_set_after_the_inputs_are_marked():
    def model(x):
        builder = fxhlo.StableHLOCompositeBuilder("mylib.gate")
        x = builder.mark_inputs(x)
        builder.attr = {"width": 3}
        builder.attr["kind"] = "soft"
        return builder.mark_outputs(x.sigmoid())

    text = assert_matches_eager(model, (torch.randn(3),)).text()
    assert "width = 3" in text and 'kind = "soft"' in text


PARTS = [
    (aten.bmm, lambda x: torch.einsum("bij,bkj->bik", x, x)),
    (aten.bmm, lambda x: F.bilinear(x[:, 0], x[:, 1], x[0, :, None].expand(4, 4, 4))),
    (aten.bmm, lambda x: F.scaled_dot_product_attention(x, x, x)),
    (aten.mm, lambda x: torch.tensordot(x, x[0], 1)),
    (aten.mv, lambda x: x[0] @ x[0, 0]),
    (aten.dot, lambda x: x[0, 0] @ x[0, 0]),
    (aten.matmul, lambda x: F.linear(x, x[0])),
    (aten.avg_pool2d, lambda x: F.avg_pool1d(x, 2)),
    (aten._adaptive_avg_pool2d, lambda x: F.adaptive_avg_pool1d(x, 3)),
    (aten._adaptive_avg_pool3d, lambda x: F.adaptive_avg_pool3d(x.expand(2, -1, -1, -1), 3)),
    (aten.adaptive_max_pool2d, lambda x: F.adaptive_max_pool1d(x, 3)),
    (aten.max_pool2d_with_indices, lambda x: F.max_pool1d(x, 2, return_indices=True)),
    (aten.max_pool3d_with_indices, lambda x: F.max_pool3d(x[None], 2)),
    (aten.linalg_cholesky_ex, lambda x: torch.linalg.cholesky(x.abs().diag_embed())),
]


@pytest.mark.parametrize(("op", "function"), PARTS, ids=[str(op) for op, _ in PARTS])
def test_an_op_is_found_inside_those_that_eager_runs_it_for(op, function):
    program = assert_matches_eager(function, (torch.randn(2, 4, 4),), options={"composites": [op]})
    assert f"{op}.default" in dict(composites(program))


def test_a_product_inside_einsum_at_dynamic_sizes_and_in_training():
    model = Loss(lambda x, w: torch.einsum("bij,kj->bik", x, w).square().sum(), w=torch.randn(2, 4))
    calls, shapes = [(torch.randn(n, 3, 4),) for n in (2, 5, 1)], ({0: "n"},)
    program = assert_matches_eager(model, *calls, dynamic_shapes=shapes, options={"composites": [aten.bmm]})
    training = assert_gradients_match(model, *calls, dynamic_shapes=shapes, composites=[aten.bmm])
    assert (len(composites(program)), len(composites(training))) == (1, 2)
