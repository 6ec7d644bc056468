"""On the four CPU devices that conftest.py asks for."""

import copy
import re
from collections import Counter

import jax
import numpy as np
import pytest
import torch
from jax.sharding import PartitionSpec as P
from torch import nn
from torch.nn import functional

import fxhlo
from support import assert_same
from training_support import Loss, assert_same_weights, eager_gradients, eager_step


def mesh_of(**axes):
    return jax.make_mesh(tuple(axes.values()), tuple(axes), devices=jax.devices("cpu"))


def collectives(text):
    kinds = "all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute"
    return Counter(re.findall(rf" ({kinds})(?:-start)?\(", text))


def shares(program):
    """The shape of what each device holds of each weight that the program runs with."""
    store = program._runtime.store
    arrays = zip(store.slots, store.arrays(store.slots))
    return {name: [shard.data.shape for shard in array.addressable_shards] for name, array in arrays}


class Net(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4)
        self.dropout, self.head = nn.Dropout(dropout), nn.Linear(4, 8)

    def forward(self, x, labels):
        pixels = self.dropout(self.norm(self.conv(x)).tanh()).flatten(2).mT
        return functional.cross_entropy(self.head(pixels).mean(1), labels, ignore_index=0)


def batch(size=8):
    return torch.randn(size, 2, 5, 5), torch.randint(0, 8, (size,))


BY_BATCH = {"x": P("data"), "labels": P("data")}


def test_a_data_parallel_step():
    model = Net()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    step = fxhlo.export_training_step(model, optimizer, batch()).shard(mesh_of(data=4), BY_BATCH)
    for _ in range(5):
        args = batch()
        assert_same(step(*args), eager_step(model, optimizer, *args))
        optimizer.param_groups[0]["lr"] *= 2
    assert_same_weights(step, model)
    text = step.compiled_text(*args)
    assert set(collectives(text)) == {"all-reduce"}
    assert re.search(r"entry_computation_layout=.*f32\[2,2,5,5\]", text)
    assert shares(step)["head.weight"] == [(8, 4)] * 4


def test_the_optimiser_s_state_lies_with_its_parameter_and_is_saved_whole(tmp_path):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    step = fxhlo.export_training_step(model, optimizer, batch(), dynamic_shapes=[{0: "batch"}] * 2)
    step = step.shard(mesh_of(data=2, model=2), {"head.weight": P(("data", "model")), "norm.*": P("model"), **BY_BATCH})
    for args in (batch(4), batch(4), batch(6)):
        assert_same(step(*args), eager_step(model, optimizer, *args))
    assert shares(step)["head.weight"] == shares(step)["head.weight.momentum_buffer"] == [(2, 4)] * 4
    with pytest.raises(fxhlo.InputError, match="x: axis 0 has the size 3, which 2 devices cannot share evenly"):
        step(*batch(3))
    assert_same_weights(step, model)
    torch.testing.assert_close(step.optimizer_state_dict()["state"], optimizer.state_dict()["state"])

    step.save(tmp_path / "step", args)
    assert_same(fxhlo.load(tmp_path / "step")(*args), eager_step(model, optimizer, *args))


def test_dropout_draws_the_same_numbers_on_any_number_of_devices():
    program, args = fxhlo.export_gradients(Net(dropout=0.5), batch()), batch()
    sharded = program.shard(mesh_of(data=4), BY_BATCH)
    for _ in range(2):
        assert_same(sharded(*args), program(*args))


TENSOR_PARALLEL = {
    re.compile(r".*\.(q|k|v|gate|up)_proj\.weight"): P("model", None),
    re.compile(r".*\.(o|down)_proj\.weight"): P(None, "model"),
}


def llama():
    transformers = pytest.importorskip("transformers")
    sizes = dict(hidden_size=32, intermediate_size=48, num_attention_heads=8, num_key_value_heads=4, vocab_size=40)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=2, use_cache=False, **sizes))


def test_a_tensor_parallel_llama():
    model, ids = llama().eval(), torch.randint(0, 40, (2, 7))
    program = fxhlo.export(model, (ids,)).shard(mesh_of(model=4), TENSOR_PARALLEL)
    assert_same(program(ids).logits, model(ids).logits)
    held = shares(program)
    for name, weight in model.named_parameters():
        assert [np.prod(shape) for shape in held[name]] == [weight.numel() / (4 if "_proj" in name else 1)] * 4
    # As in Megatron: one sum after each attention and one after each MLP, and no weight is ever gathered.
    assert collectives(program.compiled_text(ids)) == {"all-reduce": 4}


def test_llama_s_gradients_over_data_and_tensors_at_once():
    model, ids = llama(), torch.randint(0, 40, (4, 7))
    kwargs, specs = {"input_ids": ids, "labels": ids}, TENSOR_PARALLEL | {"input_ids": P("data"), "labels": P("data")}
    program = fxhlo.export_gradients(model, (), kwargs).shard(mesh_of(data=2, model=2), specs)
    assert_same(program(**kwargs), eager_gradients(model, (), kwargs))


def test_64_bits_writes_to_inputs_and_sizes_from_data():
    def positive(x, counts):
        counts.add_(2**40)
        return x[x > 0], counts.sum()

    x, ours, theirs = torch.randn(8, dtype=torch.float64), torch.arange(4), torch.arange(4)
    program = fxhlo.export(positive, (x, ours)).shard(mesh_of(data=4), {"*": P("data")})
    assert_same((program(x, ours), ours), (positive(x, theirs), theirs), rtol=0, atol=0)


def test_a_sharded_program_follows_its_model_and_takes_other_weights():
    model, x = nn.Linear(3, 8), torch.randn(2, 3)
    other = copy.deepcopy(model)
    program = fxhlo.export(model, (x,), dynamic_shapes=[{0: "n"}]).shard(mesh_of(model=4), {"weight": P("model")})
    assert_same(program(x), model(x))
    with torch.no_grad():
        model.weight.add_(1)
    assert_same(program.specialize(n=2)(x), model(x))
    assert_same(program.with_weights(other.state_dict())(x), other(x))
    assert_same(program(x), model(x))
    assert [array.shape for array in program.arguments(x)] == [(8, 3), (8,), (2, 3)]


def test_to_jax_keeps_the_weights_where_they_lie():
    model, x = nn.Linear(3, 8), torch.randn(2, 3)
    weights, fn = fxhlo.export(model, (x,)).shard(mesh_of(model=4), {"weight": P("model")}).to_jax()
    assert [shard.data.shape for shard in weights["weight"].addressable_shards] == [(2, 3)] * 4
    assert_same(torch.tensor(np.asarray(jax.jit(fn)(weights, x.numpy()))), model(x))


def test_a_tied_weight_answers_to_all_its_names():
    model = nn.Sequential(nn.Embedding(8, 3), nn.Linear(3, 8, bias=False))
    model[1].weight = model[0].weight
    for name in ("0.weight", "1.weight"):
        program = fxhlo.export(model, (torch.arange(3),)).shard(mesh_of(model=4), {name: P("model")})
        assert list(shares(program).values()) == [[(2, 3)] * 4]


@pytest.mark.parametrize(
    ("specs", "error", "message"),
    [
        ({"wieght": P("model")}, fxhlo.InputError, "'wieght' matches no argument.*the inputs are x"),
        ({"w": P("data")}, fxhlo.InputError, r"w: .* not among the mesh's, \('model',\)"),
        ({"w": P(None, "model")}, fxhlo.InputError, "w: axis 1 has the size 3, which 4 devices"),
        ({"w": P(None, None, "model")}, fxhlo.InputError, "w: .* more axes than its shape"),
        ({"x": P("model", "model")}, fxhlo.InputError, "x: .* an axis of the mesh twice"),
        ({"w": ("model", None)}, TypeError, "expected a name pattern and a jax.sharding.PartitionSpec"),
        (P("model"), TypeError, "expected a dict from name patterns"),
    ],
)
def test_specs_that_are_refused(specs, error, message):
    program = fxhlo.export(Loss(torch.matmul, w=torch.ones(4, 3)), (torch.ones(4, 4),))
    with pytest.raises(error, match=message):
        program.shard(mesh_of(model=4), specs)


def test_devices_are_not_a_mesh():
    with pytest.raises(TypeError, match=r"expected a jax\.sharding\.Mesh, not a list"):
        fxhlo.export(torch.sin, (torch.ones(4),)).shard(jax.devices(), {})
