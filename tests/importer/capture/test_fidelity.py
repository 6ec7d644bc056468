"""Places where a plain trace parts from eager: grad modes, methods, subclasses, views, strides and threads."""

import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import fxhlo
from support import assert_matches_eager, assert_same, first_trace
from training_support import Loss, assert_gradients_match

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")

PADDINGS = [
    torch.tensor(rows).bool()
    for rows in ([[0, 0, 0, 0], [0, 0, 1, 1]], [[0, 1, 0, 0], [0, 0, 1, 1]], [[0, 0, 0, 1], [1, 1, 1, 1]])
]


def encoder(**settings):
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 2, **settings).eval()


@pytest.mark.parametrize(
    ("mode", "build"),
    [
        (torch.no_grad, encoder),
        (torch.inference_mode, lambda: encoder(norm=nn.LayerNorm(8))),
        (contextlib.nullcontext, lambda: encoder(mask_check=False).requires_grad_(False)),
        (torch.no_grad, lambda: encoder(enable_nested_tensor=False)),
        (contextlib.nullcontext, encoder),
    ],
    ids=["no_grad", "inference_mode", "frozen", "not nested", "with gradients"],
)
def test_an_encoder_treats_padding_as_in_the_grad_mode_of_the_import(mode, build):
    model, x = build(), torch.randn(2, 4, 8)
    if model.norm is not None:
        nn.init.normal_(model.norm.bias)
    with mode():
        program = fxhlo.export(model, (x,), {"src_key_padding_mask": PADDINGS[0]})
        expected = [model(x, src_key_padding_mask=padding).detach() for padding in PADDINGS]
    assert_same([program(x, src_key_padding_mask=padding) for padding in PADDINGS], expected)


def test_masks_on_the_fast_paths_of_a_layer_and_of_attention():
    layer, x = encoder().layers[0], torch.randn(2, 4, 8)

    def model(x, bias, padding):
        return layer(x, bias), layer.self_attn(x, x, x, padding, need_weights=False)[0]

    with torch.no_grad():
        assert_matches_eager(model, (x, -torch.rand(4, 4).triu(1), PADDINGS[2]))


def test_check_runs_eager_in_the_callers_grad_mode():
    def model(x, padding, network=encoder()):  # noqa: B008
        return network(x, src_key_padding_mask=padding) + torch.is_grad_enabled()

    for mode in (torch.no_grad, torch.enable_grad):
        with mode():
            assert fxhlo.check(model, (torch.randn(2, 4, 8), PADDINGS[0])).ok


def test_a_frozen_encoder_in_training():
    model = Loss(lambda x, w: (frozen(x, src_key_padding_mask=PADDINGS[0]) * w).sum(), w=torch.randn(4, 8))
    frozen = encoder().requires_grad_(False)
    assert_gradients_match(model, (torch.randn(2, 4, 8),))


class Codec(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.norm = nn.Linear(3, 3), nn.BatchNorm1d(3)

    def forward(self, x):
        return self.inner(x)

    def decode(self, x, scale=1):
        return self.norm(self(x)) * scale


@pytest.mark.parametrize("wrap", [lambda method: method, functools.partial])
def test_a_method_has_the_weights_of_its_module(wrap):
    model, x = Codec(), torch.randn(4, 3)
    program = fxhlo.export(wrap(model.decode), (x,), composites=[nn.BatchNorm1d])
    assert program.weights.keys() == model.state_dict().keys()
    assert "eps" in program.text() and 'loc("inner"' in program.text(locations=True)
    model.inner.weight = nn.Parameter(torch.randn(3, 3))
    assert_same(program(x), model.decode(x).detach())
    assert_same(dict(program.weights), dict(model.state_dict()))


@pytest.mark.parametrize("view", [torch.conj, torch.ops.aten._neg_view])
def test_a_conjugate_or_negative_view_is_another_tensor(view, tmp_path):
    class Filter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("forth", torch.randn(3, dtype=torch.complex64))
            self.register_buffer("back", view(self.forth))
            self.register_buffer("phase", torch.randn(3, dtype=torch.complex64))

        def forward(self, x):
            self.phase = view(self.phase)
            return x * self.forth, x * self.back, x * self.phase

    model, x = Filter(), torch.randn(3)
    fxhlo.export(model, (x,)).save(tmp_path / "saved")
    program = fxhlo.load(tmp_path / "saved")
    for _ in range(2):
        assert_same(program(x), model(x))


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs or {})
        return result * 2 if function is torch.sin else result


class Tagged(torch.Tensor):
    def describe(self):
        return "tagged"


def test_a_subclass_that_changes_what_ops_do_is_refused():
    x = torch.randn(2)
    program = fxhlo.export(lambda x: torch.sin(x), (x.as_subclass(Tagged),))
    for plain in (x, x, nn.Parameter(x), x.as_subclass(Tagged)):
        assert_same(program(plain), x.sin())
    with pytest.raises(fxhlo.InputError, match="x: a Doubling overrides __torch_function__"):
        program(x.as_subclass(Doubling))
    with pytest.raises(fxhlo.UnsupportedError, match="a Doubling overrides __torch_function__"):
        fxhlo.export(lambda x: torch.sin(x), (x.as_subclass(Doubling),))


def test_torch_compile_follows_such_a_subclass():
    x = torch.randn(2).as_subclass(Doubling)
    assert torch.compile(lambda x: torch.sin(x), backend="fxhlo")(x).tolist() == pytest.approx(torch.sin(x).tolist())
    torch.compiler.reset()


def layouts():
    return {"dense": torch.randn(3, 4), "transposed": torch.randn(4, 3).T, "with gaps": torch.randn(3, 8)[:, :4]}


def via_a_product(x):
    y = x * 2
    y.flatten()[0] = 9
    return y


def read_after_a_write(x):
    y = x.contiguous()
    x.add_(1)
    return y


@pytest.mark.parametrize("example", layouts())
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.contiguous().add_(1).sum(),
        lambda x: x.reshape(-1).mul_(2).sum(),
        lambda x: x.to(memory_format=torch.contiguous_format).neg_().sum(),
        via_a_product,
        read_after_a_write,
    ],
)
def test_a_write_that_strides_steer_needs_those_of_the_example(function, example):
    program = fxhlo.export(function, (layouts()[example],))
    for name, ours in layouts().items():
        if name == example:
            theirs = torch.empty_strided(ours.shape, ours.stride()).copy_(ours)
            assert_same((program(ours), ours), (function(theirs), theirs))
        else:
            with pytest.raises(fxhlo.InputError, match="must lie in memory as the example did"):
                program(ours)


def test_other_writes_take_any_strides():
    def function(x):
        y = x.sin().contiguous().flatten().relu_()
        x.reshape(3, 2, 2)[0].zero_()
        return y

    program = fxhlo.export(function, (torch.randn(3, 4),))
    for ours in layouts().values():
        theirs = ours.clone()
        assert_same((program(ours), ours), (function(theirs), theirs))


def test_a_size_of_one_turns_a_copy_into_a_view():
    program = fxhlo.export(lambda x: x.T.contiguous().add_(1), (torch.ones(2, 3),), dynamic_shapes=({0: "n"},))
    with pytest.raises(fxhlo.InputError, match="n != 1 .*contiguous.* would give a view"):
        first_trace(program)(torch.ones(1, 3))


def test_strides_in_a_saved_program_an_exported_one_and_training(tmp_path):
    model = Loss(lambda x, w: (x.contiguous().add_(1) * w).sum(), w=torch.randn(4))
    dense, _, with_gaps = layouts().values()
    fxhlo.export(model, (with_gaps,)).save(tmp_path / "saved", (with_gaps,))
    loaded = fxhlo.load(tmp_path / "saved")
    assert_same(loaded(with_gaps), model(with_gaps).detach())
    traced = fxhlo.import_program(torch.export.export(model, (dense,))), fxhlo.export_gradients(model, (dense,))
    for program, x in ((loaded, dense), *((each, with_gaps) for each in traced)):
        with pytest.raises(fxhlo.InputError, match="must lie in memory as the example did"):
            program(x)


def test_imports_in_several_threads_leave_torchs_flags():
    def flags():
        backends = (
            torch.backends.mkldnn.enabled,
            torch.backends.cudnn.enabled,
            torch.backends.mha.get_fastpath_enabled(),
        )
        return backends, torch.compiler.is_compiling(), max, nn.Module.__call__

    def run(model, export):
        return export(model, (x,), dynamic_shapes=({0: "n"},))(x)

    x, before = torch.randn(2, 3), flags()
    models = [Loss(lambda x, w: nn.functional.mish(x @ w).std(), w=torch.randn(3, 3)) for _ in range(3)] * 2
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(run, models, [fxhlo.export] * 3 + [fxhlo.export_gradients] * 3))
    assert flags() == before
    assert_same([*results[:3], *(loss for loss, _ in results[3:])], [model(x).detach() for model in models])


def test_a_layer_that_is_converted_in_forward():
    class Router(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(3, 2)

        def forward(self, x):
            self.linear = self.linear.to(x.dtype)
            return self.linear(x)

    assert_matches_eager(Router(), (torch.rand(4, 3),))
    with pytest.raises(fxhlo.UnsupportedError, match="converts the weights of a Linear(?s:.*)test_fidelity.py"):
        fxhlo.export(Router(), (torch.rand(4, 3).double(),))
