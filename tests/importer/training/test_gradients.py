import copy

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import fxhlo
from support import assert_same, cloned, first_trace
from training_support import Loss, assert_gradients_match, eager_gradients

aten = torch.ops.aten


class Language(nn.Module):
    """Has a tied, a frozen and an unused parameter."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 4, padding_idx=0)
        self.mix, self.frozen, self.unused = nn.Linear(4, 4), nn.Linear(4, 4).requires_grad_(False), nn.Linear(2, 2)
        self.head = nn.Linear(4, 11, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids, *, labels):
        logits = self.head(self.frozen(self.mix(self.embed(ids)).relu_()))
        return functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), ignore_index=3)


def tokens(*shape):
    return torch.randint(0, 11, shape)


def test_frozen_unused_and_tied_parameters_and_ignored_labels():
    model, ids, labels = Language(), tokens(3, 5), tokens(3, 5)
    labels[0], ids[1, :2] = 3, 0
    program = assert_gradients_match(model, ((ids,), {"labels": labels}))
    assert list(program(ids, labels=labels)[1]) == ["embed.weight", "mix.weight", "mix.bias"]
    assert list(program.weights) == list(model.state_dict())
    assert all(parameter.grad is None for parameter in model.parameters())
    with pytest.raises(fxhlo.InputError, match="out of range for an axis of size 11"):
        program(torch.full_like(ids, 11), labels=labels)


def test_dynamic_sizes():
    axes = {0: "batch", 1: "length"}
    calls = [((tokens(*shape),), {"labels": tokens(*shape).clamp(min=4)}) for shape in [(3, 5), (2, 7), (1, 1)]]
    program = assert_gradients_match(Language(), *calls, dynamic_shapes={"ids": axes, "labels": axes})
    assert [slot.shape for slot in program.signature.arguments if slot.role == "input"] == [("batch", "length")] * 2


class HalvesLongGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / 2 if gradient.shape[0] > 4 else gradient


def test_a_guard_of_the_backward_pass_alone_is_kept():
    model = Loss(lambda x, w: HalvesLongGradients.apply(x * w).sum(), w=torch.randn(3))
    program = assert_gradients_match(model, (torch.randn(6, 3),), (torch.randn(9, 3),), dynamic_shapes=[{0: "n"}])
    with pytest.raises(fxhlo.InputError, match="n = 4.*needs n > 4"):
        first_trace(program)(torch.randn(4, 3))


def test_a_dynamic_size_that_the_model_fixes():
    model, x = Loss(lambda x, w: (x * w).sum(), w=torch.randn(3)), torch.randn(3)
    with pytest.raises(fxhlo.UnsupportedError, match="n was declared dynamic.*to be 3"):
        fxhlo.export_gradients(model, (x,), dynamic_shapes=[{0: "n"}])
    program = assert_gradients_match(model, (x,), dynamic_shapes=[{0: Dim.AUTO}])
    assert program.signature.arguments[-1].shape == (3,)


def hooked(x, w):
    y = x * w
    y.register_hook(lambda gradient: gradient.clamp(-0.5, 0.5))
    return y.square().sum()


def without_gradient(x, w):
    with torch.no_grad():
        a = w * 2
    with torch.inference_mode():
        b = w * 3
    return (x * w * a + b.clone() + w.detach() * w.data).sum()


def written_through_views(x, w):
    y = (x * w).clone()
    y[:, 0] = w[1] * 2
    y.t()[1].mul_(3)
    return y.square().sum()


def penalised(x, w):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(torch.einsum("ij,k->i", x * w, w).tanh().sum(), x, create_graph=True)
    return slope.square().sum()


OUTSIDE = torch.tensor([1.0, 2.0, 3.0])
STEERED = {
    "function": lambda x, w: HalvesLongGradients.apply(x * w).square().sum(),
    "hook": hooked,
    "no_grad": without_gradient,
    "views": written_through_views,
    "penalty": penalised,
    "checkpoint": lambda x, w: checkpoint(lambda y: (y * w).sin(), x * w, use_reentrant=False).sum(),
    "constants": lambda x, w: (x * w * OUTSIDE * torch.tensor([2.0, 0.0, 1.0])).sum(),
    "mask": lambda x, w: (x * w)[x > 0].square().sum(),
}


@pytest.mark.parametrize("name", STEERED)
def test_autograd_is_eager_s_own(name):
    assert_gradients_match(Loss(STEERED[name], w=torch.randn(3)), (torch.randn(5, 3),), (torch.randn(5, 3),))


def test_hooks_on_parameters_and_modules():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1), Loss(torch.sum))
    model[0].bias.register_hook(lambda gradient: gradient * 5)
    model[1].register_full_backward_hook(lambda module, inputs, outputs: (-inputs[0],))
    x = torch.randn(2, 3)
    actual = fxhlo.export_gradients(model, (x,))(x)
    assert_same(actual, eager_gradients(model, (x,)))


class Remembers(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.seen = nn.Linear(3, 3), nn.BatchNorm1d(3), []
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        y = self.norm(self.linear(x))
        self.total = self.total + y.detach()[0]
        self.last = y
        self.seen.append(y)
        return (y * self.total).square().mean()


def test_buffers_carry_over_and_the_model_is_left_alone():
    model = Remembers()
    before = cloned(dict(model.state_dict()))
    program = fxhlo.export_gradients(model, (torch.randn(4, 3),))
    assert model.seen == []
    assert not hasattr(model, "last")
    assert_same(dict(model.state_dict()), before, rtol=0, atol=0)
    for x in torch.randn(3, 4, 3):
        assert_same(program(x), eager_gradients(model, (x,)), atol=1e-5, rtol=1e-4)
    assert_same(dict(program.weights), {name: model.state_dict()[name] for name in program.weights})


def test_an_assigned_attribute_carries_over_if_the_next_call_reads_it():
    class Averages(nn.Linear):
        def forward(self, x):
            self.last = super().forward(x)
            self.average = self.combine((self.average, self.last.detach()[0]))
            return (self.last * self.average[:2]).sum()

    model, calls = Averages(3, 2), [(x,) for x in torch.randn(3, 4, 3)]
    model.average, model.last, model.combine = torch.ones(2), torch.zeros(7), sum
    program = fxhlo.export_gradients(model, calls[0])
    for call in calls:
        assert_same(program(*call), eager_gradients(model, call))
    model.combine = torch.cat
    with pytest.raises(
        fxhlo.UnsupportedError, match="reads average and assigns it a tensor that cannot take its place"
    ):
        fxhlo.export_gradients(model, calls[0])


def test_dropout_uses_one_mask_in_both_passes_and_a_new_one_in_each_call():
    model = Loss(lambda x, w: functional.dropout(x * w, 0.25).sum(), w=torch.ones(4000))
    x = torch.rand(4000) + 1
    program = fxhlo.export_gradients(model, (x,))
    (loss, first), (_, second) = program(x), program(x)
    kept = first["w"] != 0
    assert_same((loss, first["w"]), ((x * kept).sum() / 0.75, x * kept / 0.75))
    assert 0.72 < kept.float().mean() < 0.78
    assert not torch.equal(first["w"], second["w"])


EINSUMS = {
    "bij,bjk->bik": [(2, 3, 4), (2, 4, 5)],
    "bhqd,bhkd->bhqk": [(2, 3, 4, 5), (2, 3, 6, 5)],
    "ij,jk,kl->li": [(2, 3), (3, 4), (4, 5)],
    "...ij,...jk": [(2, 1, 3, 4), (5, 4, 2)],
    "ij,k->i": [(2, 3), (4,)],
    "iij,j->i": [(3, 3, 2), (2,)],
    "ii": [(3, 3)],
    "ij,ij->i": [(2, 1), (2, 3)],
    "i,j->ij": [(1,), (3,)],
    ",i->i": [(), (3,)],
}


class Einsums(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.operands = nn.ModuleList(
            nn.ParameterList(torch.randn(shape, dtype=dtype) for shape in shapes) for shapes in EINSUMS.values()
        )

    def forward(self):
        results = [torch.einsum(equation, *operands) for equation, operands in zip(EINSUMS, self.operands)]
        return sum(result.sin().real.sum() for result in results)


def test_einsum_s_complex_gradient():
    assert_gradients_match(Einsums(torch.complex128), ())


def test_einsum_s_gradient_has_no_reshape():
    counts = assert_gradients_match(Einsums(torch.float64), ()).op_counts()
    assert counts["stablehlo.dot_general"]
    assert not [name for name in counts if "reshape" in name]


def test_every_form_of_matmul_and_linear():
    def products(v, m, stack, single, bias):
        results = [v @ v, v @ m, m @ v, stack @ m, m @ stack, stack @ v, v @ stack, single @ stack]
        results += [functional.linear(stack, m, bias), functional.linear(v, m, bias), functional.linear(stack, v)]
        return sum(result.sin().sum() for result in results)

    shapes = {"v": (3,), "m": (3, 3), "stack": (2, 3, 3), "single": (4, 1, 2, 3), "bias": (3,)}
    assert_gradients_match(Loss(products, **{name: torch.randn(shape).double() for name, shape in shapes.items()}), ())


def test_autocast():
    def mixed(x, w):
        with torch.autocast("cpu", torch.bfloat16):
            return functional.linear(x, w).float().square().sum()

    program = assert_gradients_match(Loss(mixed, w=torch.randn(2, 3)), (torch.randn(4, 3),))
    assert "bf16" in program.text()


def test_options_reach_ops_that_autograd_takes_apart():
    model = nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3), nn.Softplus(), Loss(lambda x: x.square().sum()))
    text = assert_gradients_match(
        model, (torch.randn(2, 3),), composites=[aten.layer_norm, aten.linear, nn.Softplus]
    ).text()
    for name in ("aten.layer_norm.default", "aten.linear.default", "torch.Softplus"):
        assert text.count(f'stablehlo.composite "{name}"') == 1


def test_an_error_in_the_backward_pass_names_the_forward_line():
    def fails(gradient, output):
        raise NotImplementedError("not on this hardware")

    model = nn.Sequential(nn.Linear(3, 3), Loss(lambda x: x.tanh().sum()))
    with pytest.raises(fxhlo.UnsupportedError, match=r"(?s)tanh_backward.*in 1, at .*test_gradients.py.*x\.tanh\(\)"):
        fxhlo.export_gradients(model, (torch.randn(2, 3),), rules={aten.tanh_backward: fails})


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, w: x * w, r"scalar loss.*shape \[3, 3\]"),
        (lambda x, w: ((x * w).sum(), x), "scalar loss.*a tuple"),
        (lambda x, w: x.sum(), "depends on no parameter"),
        (lambda x, w: checkpoint(lambda y: functional.dropout(y).sin(), w, use_reentrant=False).sum(), "checkpoint"),
        (lambda x, w: w.sum().backward() or w.sum(), r"calls backward\(\) itself"),
        (lambda x, w: functional.embedding(x.long(), w, sparse=True).sum(), "gradient is sparse"),
    ],
)
def test_refusals(function, message):
    model = Loss(function, w=torch.randn(3, 1))
    with pytest.raises(fxhlo.UnsupportedError, match=message):
        fxhlo.export_gradients(model, (torch.randn(3),))
    assert type(model.w) is nn.Parameter


def test_a_parameter_reached_from_outside_its_module_is_refused():
    model = Loss(lambda x, w: (x * w * hidden).sum(), w=torch.randn(3))
    hidden = model.w
    with pytest.raises(fxhlo.UnsupportedError, match="reaches w through a closure"):
        fxhlo.export_gradients(model, (torch.randn(3),))


@pytest.mark.parametrize("kernel", ["foreach", "fused"])
def test_gradients_follow_an_optimiser_s_updates(kernel):
    # Transposed, so that the program needs a copy of it.
    model, x = Loss(lambda x, w: (x * w).sin().sum(), w=torch.randn(3, 2).t()), torch.randn(3)
    program, optimizer = fxhlo.export_gradients(model, (x,)), torch.optim.AdamW([model.w], lr=0.5, **{kernel: True})
    for each in (program, program, program.with_weights({})) * 2:
        assert_same(each(x), eager_gradients(model, (x,)))
        optimizer.step()
    assert_same(torch.from_numpy(program.arguments(x)[0]), model.w.detach())

    pending = (model.w * model.w).sum()
    program(x)
    pending.backward()  # which raises if the call counts as a write to the model


def test_the_caller_s_gradient_mode_does_not_matter():
    model, x = Loss(lambda x, w: (x * w).sum(), w=torch.randn(3)), torch.randn(3)
    with torch.inference_mode():
        program = fxhlo.export_gradients(model, (x,))
    assert_same(program(x), eager_gradients(copy.deepcopy(model), (x,)))
