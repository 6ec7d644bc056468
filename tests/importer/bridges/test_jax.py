import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import fxhlo
from fxhlo_maps import hlo
from support import assert_same
from training_support import Loss, eager_gradients, eager_step


def to_jax(tensor):
    return jnp.asarray(hlo.to_numpy(tensor))


def to_torch(nest):
    return jax.tree.map(lambda array: hlo.from_numpy(np.array(array)), nest)


@pytest.fixture(params=[False, True], ids=["x64 off", "x64 on"])
def x64(request):
    with jax.enable_x64(request.param):
        yield request.param


class Words(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(7, 4), nn.Linear(4, 7)

    def forward(self, ids, *, extra):
        positions = torch.arange(ids.shape[1]).unsqueeze(1)
        logits = self.head(self.embed(ids) + positions) * extra["scale"]
        return {"best": logits.argmax(-1), "logits": logits}


def words(*shape):
    return torch.randint(0, 7, shape)


def test_plain_jitted_and_exported_calls(x64):
    model, ids, scale = Words(), words(2, 3), torch.rand(7)
    weights, fn = fxhlo.export(model, (ids,), {"extra": {"scale": scale}}).to_jax()
    assert list(weights) == list(model.state_dict())
    args, kwargs = (weights, to_jax(ids)), {"extra": {"scale": to_jax(scale)}}
    exported = jax.export.export(jax.jit(fn))(*args, **kwargs)
    assert "custom_call" not in exported.mlir_module()
    for function in (fn, jax.jit(fn), exported.call):
        assert_same(to_torch(function(*args, **kwargs)), model(ids, extra={"scale": scale}))
    assert jax.config.jax_enable_x64 == x64


def test_outputs_serve_as_operands_of_jax(x64):
    x = torch.randn(3, 4)
    weights, fn = fxhlo.export(lambda x: (x.argmax(1), x.tanh()), (x,)).to_jax()

    def twice(x):
        best, y = fn(weights, jnp.sin(x))
        return jnp.take_along_axis(fn(weights, y)[1], best.astype(jnp.int32)[:, None], 1)

    for function in (twice, jax.jit(twice)):
        assert_same(to_torch(function(to_jax(x))), x.sin().tanh().tanh().amax(1, keepdim=True))


def test_vmap_and_grad():
    model, x = nn.Linear(3, 2), torch.randn(4, 5, 3)
    weights, fn = fxhlo.export(model, (x[:, 0],)).to_jax()
    assert_same(to_torch(jax.vmap(fn, (None, 1), 1)(weights, to_jax(x))), model(x))
    with pytest.raises(fxhlo.UnsupportedError, match="export_gradients"):
        jax.grad(lambda weights: fn(weights, to_jax(x[:, 0])).sum())(weights)


def test_gradients_have_the_keys_of_the_weights():
    model, x = nn.Sequential(nn.Linear(3, 2), Loss(lambda y: y.square().sum())), torch.randn(4, 3)
    weights, fn = fxhlo.export_gradients(model, (x,)).to_jax()
    loss, gradients = jax.jit(fn)(weights, to_jax(x))
    assert gradients.keys() == weights.keys()
    torch.testing.assert_close(to_torch((loss, gradients)), eager_gradients(model, (x,)))


def test_a_training_step_in_a_scan(x64):
    model = nn.Sequential(nn.Linear(3, 2, bias=False), nn.BatchNorm1d(2), Loss(lambda y: y.sin().sum()))
    optimizer, batches = torch.optim.AdamW(model.parameters(), lr=0.5), torch.randn(5, 4, 3)
    step = fxhlo.export_training_step(model, optimizer, (batches[0],))
    optimizer.param_groups[0]["lr"] = 0.01
    start, fn = step.to_jax()
    weights, losses = jax.lax.scan(lambda weights, x: fn(weights, x)[::-1], start, to_jax(batches))
    before = copy.deepcopy(dict(model.state_dict()))

    assert_same(to_torch(losses), torch.stack([eager_step(model, optimizer, x) for x in batches]))
    for name, expected in model.state_dict().items():
        assert_same(to_torch(weights[name]), expected)
        assert_same(to_torch(start[name]), before[name])
        assert_same(step.weights[name], before[name])


def test_random_state_and_written_inputs_are_returned():
    weights, fn = fxhlo.export(lambda x: x.add_(1) * torch.rand(8), (torch.zeros(8),)).to_jax()
    first, advanced, written = fn(weights, jnp.ones(8))
    assert written["x"].tolist() == [2] * 8
    assert (fn(weights, jnp.ones(8))[0] == first).all()
    assert (fn(advanced, jnp.ones(8))[0] != first).all()


def test_dynamic_sizes_stay_symbolic_in_jax_export(x64):
    model, scale = Words(), torch.rand(7)
    shapes = {"ids": {0: "batch", 1: Dim("length", max=16)}, "extra": {"scale": None}}
    weights, fn = fxhlo.export(model, (words(2, 3),), {"extra": {"scale": scale}}, dynamic_shapes=shapes).to_jax()
    extra = {"scale": to_jax(scale)}

    def export(*constraints):
        ids = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, n", constraints=constraints), to_jax(words(1)).dtype)
        return jax.export.export(jax.jit(fn))(weights, ids, extra=extra)

    with pytest.raises(fxhlo.InputError, match="needs length <= 16, which JAX cannot prove for length = n"):
        export()
    exported = export("n <= 16")
    for function, ids in [(exported.call, words(4, 5)), (exported.call, words(1, 9)), (jax.jit(fn), words(3, 6))]:
        assert_same(to_torch(function(weights, to_jax(ids), extra=extra)), model(ids, extra={"scale": scale}))
    with pytest.raises(fxhlo.InputError, match="length = 17"):
        fn(weights, to_jax(words(1, 17)), extra=extra)


def test_numbers_are_static():
    def repeated(x, count, mode):
        return x.repeat(count) if mode == "repeat" else x

    program = fxhlo.export(repeated, (torch.ones(2), 3, "repeat"), dynamic_shapes=[None, "count", None])
    weights, fn = program.to_jax()
    assert jax.jit(fn, static_argnums=(2, 3))(weights, jnp.arange(2.0), 2, "repeat").tolist() == [0, 1, 0, 1]
    with pytest.raises(fxhlo.InputError, match=r"count is a Python int.*static"):
        jax.jit(fn, static_argnums=3)(weights, jnp.arange(2.0), 2, "repeat")
    with pytest.raises(fxhlo.InputError, match="mode: expected 'repeat'"):
        fn(weights, jnp.arange(2.0), 2, "other")


def test_bfloat16():
    model, x = nn.Linear(3, 2).bfloat16(), torch.randn(4, 3).bfloat16()
    weights, fn = fxhlo.export(model, (x,)).to_jax()
    assert_same(to_torch(jax.jit(fn)(weights, to_jax(x))), model(x))


def test_float64_needs_x64():
    model, x = nn.Linear(3, 2).double(), torch.randn(4, 3).double()
    program = fxhlo.export(model, (x,))
    with pytest.raises(fxhlo.InputError, match=r"weight needs all 64 bits.*jax_enable_x64"):
        program.to_jax()
    with jax.enable_x64(True):
        weights, fn = program.to_jax()
        assert_same(to_torch(fn(weights, to_jax(x))), model(x), rtol=1e-12, atol=0)
    with pytest.raises(fxhlo.InputError, match="jax_enable_x64"):
        fn(weights, x.numpy())


def test_the_module_keeps_its_64_bits_with_x64_off():
    weights, fn = fxhlo.export(lambda x: (x * 2**40 + 5) // 2**39, (torch.ones(2, dtype=torch.int64),)).to_jax()
    assert jax.jit(fn)(weights, jnp.array([1, 3])).tolist() == [2, 6]
    with pytest.raises(fxhlo.InputError, match="x needs all 64 bits"):
        fn(weights, np.array([1, 2**40]))


def test_an_int64_state_does_not_overflow_with_x64_off():
    class Growing(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.tensor(3))

        def forward(self):
            return self.total.mul_(2**20) + 1

    weights, fn = fxhlo.export(Growing(), ()).to_jax()
    for function in (fn, jax.jit(fn), fn):
        output, weights = function(weights)
    assert (output.item(), weights["total"].item()) == (3 * 2**60 + 1, 3 * 2**60)


def test_calls_that_are_refused():
    weights, fn = fxhlo.export(nn.Embedding(7, 4), (words(2),)).to_jax()
    ids = jnp.array([1, 2])
    refused = {
        "expected the weights from to_jax": (ids,),
        "the weights lack weight": ({}, ids),
        "no weight named bias": (weights | {"bias": ids}, ids),
        r"weight: expected the shape \[7, 4\]": ({"weight": jnp.ones((6, 4))}, ids),
        "a JAX or NumPy array, but got a Tensor": (weights, words(2)),
        "but got float32": (weights, jnp.ones(2)),
        "axis 0 must be 2": (weights, jnp.array([1, 2, 3])),
        "out of range for an axis of size 7": (weights, jnp.array([1, 7])),
    }
    for message, args in refused.items():
        with pytest.raises(fxhlo.InputError, match=message):
            fn(*args)


def test_programs_that_are_refused():
    with pytest.raises(fxhlo.UnsupportedError, match="depends on data"):
        fxhlo.export(lambda x: x.nonzero(), (torch.ones(3),)).to_jax()
    with pytest.raises(fxhlo.UnsupportedError, match="without checks=True"):
        fxhlo.export(lambda x, index: x[index], (torch.ones(3), torch.tensor([1])), checks=True).to_jax()
