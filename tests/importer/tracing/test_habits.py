"""What ordinary models do, and `torch.export` does not take."""

import collections
import dataclasses
import math
import random
import subprocess
import sys
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.utils import rnn

import fxhlo
from support import assert_matches_eager, assert_one_module_serves, assert_same

CALLS = [(torch.randn(4, 3),) for _ in range(3)]


class Masked(nn.Linear):
    def forward(self, x):
        self.weight.data *= self.weight.data > 0
        self.bias.data.clamp_(-0.1, 0.1)
        return super().forward(x)


class Spectral(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.u = nn.Parameter(torch.randn(3), requires_grad=False)

    def forward(self, x):
        v = F.normalize(self.weight.data.T @ self.u.data, dim=0)
        self.u.data = F.normalize(self.weight.data @ v, dim=0)
        return F.linear(x, self.weight / (self.u @ self.weight @ v))


@pytest.mark.parametrize("kind", [Masked, Spectral])
def test_writes_through_data(kind, tmp_path):
    model = kind(3, 3)
    before = {name: x.clone() for name, x in model.state_dict().items()}
    assert_one_module_serves(model, CALLS, tmp_path)
    assert_same(dict(model.state_dict()), before)


def test_an_assignment_to_data_that_a_view_would_see_is_refused():
    class Stale(nn.Linear):
        def forward(self, x):
            old = self.bias.data
            self.bias.data = old + 1
            return x + old

    with pytest.raises(fxhlo.UnsupportedError, match=r"(?s)assignment to `data`.*return x \+ old"):
        fxhlo.export(Stale(3, 3), CALLS[0])


NUMPY = {
    "ufunc": lambda x: torch.from_numpy(np.tanh(x.detach().cpu().numpy()).mean(0)) + x,
    "table": lambda x: torch.tensor((x.numpy() * np.arange(3)).astype(np.float32)),
    "function": lambda x: torch.as_tensor(np.concatenate([x.numpy(), np.ones((1, 3))]).sum(axis=1)),
    "order": lambda x: x[torch.from_numpy(np.argsort(x.numpy()[:, 0]))],
    "norm": lambda x: x / torch.from_numpy(np.linalg.norm(x.numpy(), axis=0)),
    "constant": lambda x: x * torch.from_numpy(np.asarray(torch.arange(3.0)) ** 2) if x.sum() > 0 else x,
}


@pytest.mark.parametrize("name", NUMPY)
def test_numpy_inside_a_model(name, tmp_path):
    assert_one_module_serves(NUMPY[name], CALLS, tmp_path)


class Encoder(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, lengths):
        packed, last = self.layer(rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
        return rnn.pad_packed_sequence(packed, batch_first=True, padding_value=-1.0), last


@pytest.mark.parametrize(
    "layer",
    [nn.LSTM(3, 4, 2, bidirectional=True, proj_size=2), nn.GRU(3, 4, bias=False), nn.RNN(3, 4, nonlinearity="relu")],
    ids=lambda layer: layer.mode,
)
def test_packed_sequences(layer, tmp_path):
    calls = [(torch.randn(3, 4, 3), torch.tensor(lengths)) for lengths in ([2, 4, 3], [3, 1, 3])]
    program = assert_one_module_serves(Encoder(layer), calls, tmp_path)
    with pytest.raises(fxhlo.InputError, match="length above 0"):
        program(calls[0][0], torch.tensor([2, 0, 1]))


def test_distributions_validate_their_arguments(tmp_path):
    def policy(x):
        normal = torch.distributions.Normal(x, x.abs(), validate_args=True)
        return normal.log_prob(x + 1), torch.distributions.Categorical(logits=x, validate_args=True).entropy()

    with pytest.raises(fxhlo.InputError, match="ValueError"):
        assert_one_module_serves(policy, CALLS, tmp_path)(torch.zeros(4, 3))


@dataclasses.dataclass(frozen=True)
class Pair:
    left: torch.Tensor
    right: list
    note: str | None = None


class Graph:
    def __init__(self, x):
        self.x, self.kind = x, "plain"


def test_objects_in_and_out(tmp_path):
    def swap(pair, batch, graph):
        result = Pair(pair.right[0] * batch["scale"], [pair.left + graph.x], graph.kind)
        return result, types.SimpleNamespace(normal=torch.distributions.Normal(pair.left, 1, validate_args=False))

    def arguments(rows):
        x, y = torch.randn(2, rows)
        return Pair(x, [y]), collections.UserDict(scale=torch.randn(())), Graph(x * 2)

    axes = [{"left": {0: "n"}, "right": [{0: "n"}]}, None, {"x": {0: "n"}}]
    program, args = fxhlo.export(swap, arguments(2), dynamic_shapes=axes), arguments(5)
    (pair, holder), (expected, _) = program(*args), swap(*args)
    assert type(pair) is Pair and holder.normal.mean.equal(args[0].left)
    assert_same(vars(pair), vars(expected))
    assert [slot.name for slot in program.signature.inputs] == ["pair.left", "pair.right.0", "batch.scale", "graph.x"]
    program.save(tmp_path, args)
    assert_same(fxhlo.load(tmp_path)(*args)[0].left, expected.left)
    assert fxhlo.check(swap, args).ok
    args[2].kind = "other"
    with pytest.raises(fxhlo.InputError, match="graph.kind"):
        program(*args)


def test_a_change_to_an_object_among_the_arguments_is_refused():
    def step(graph):
        graph.x = graph.x + 1
        return graph.x

    with pytest.raises(fxhlo.UnsupportedError, match="changes an object among its arguments"):
        fxhlo.export(step, (Graph(torch.ones(2)),))


def test_a_language_model_gives_its_default_cache():
    transformers = pytest.importorskip("transformers")
    sizes = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16, vocab_size=50)
    model, ids = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).eval(), torch.randint(50, (1, 5))
    cache = fxhlo.export(model, (ids[:, :4],))(ids[:, :4]).past_key_values
    assert_same(model(ids[:, 4:], past_key_values=cache).logits, model(ids).logits[:, 4:])


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_scripted_code(tmp_path):
    @torch.jit.script
    def folded(x):
        return x * 2 if bool(x.sum() > 0) else x.abs()

    class Net(nn.Sequential):
        def forward(self, x):
            return folded(super().forward(x))

    model = Net(torch.jit.script(nn.Sequential(nn.Linear(3, 3), nn.GELU())), nn.Linear(3, 3))
    program = fxhlo.export(model, CALLS[0])
    for (x,) in [*CALLS, (CALLS[0][0] * -9,)]:
        assert_same(program(x), model(x))


class Forces(nn.Linear):
    def forward(self, x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return torch.autograd.grad(super().forward(x).tanh().sum(), x)[0]


class Straight(torch.autograd.Function):
    forward = staticmethod(lambda x: x.round())
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, gradient: gradient)


AUTOGRAD = {
    "grad": Forces(3, 5),
    "jvp": lambda x: torch.func.jvp(torch.sin, (x,), (x,))[1],
    "jacobian": lambda x: torch.func.jacrev(lambda row: row.cumsum(0).exp())(x[0]),
    "per row": lambda x: torch.vmap(torch.func.grad(lambda row: row.norm()))(x),
    "function": lambda x: torch.func.grad(lambda x: Straight.apply(x).square().sum())(3 * x),
}


@pytest.mark.parametrize("name", AUTOGRAD)
def test_autograd_inside_a_model(name, tmp_path):
    assert_one_module_serves(AUTOGRAD[name], CALLS[:2], tmp_path)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention():
    mask = create_block_mask(lambda b, h, q, k: (q > k) & (q - k < 4), None, None, 8, 8, device="cpu")
    table = torch.randn(4, 15)

    def attend(q, k, v):
        def biased(score, b, h, i, j):
            return score + table[h, i - j + 7] + (j - i) * 0.1

        return flex_attention(q, k, v, biased, mask, enable_gqa=True)

    args = torch.randn(2, 4, 8, 16), *torch.randn(2, 2, 2, 8, 16)
    assert_same(fxhlo.export(attend, args)(*args), attend(*args))


def test_a_jagged_batch(tmp_path):
    def pool(values, offsets):
        return torch.nested.nested_tensor_from_jagged(values, offsets).relu().sum(1)

    calls = [(torch.randn(6, 3), torch.tensor(offsets)) for offsets in ([0, 2, 6], [0, 5, 6])]
    assert_one_module_serves(pool, calls, tmp_path)


@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_matrices():
    class Propagate(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("adjacency", (torch.rand(4, 4) * (torch.rand(4, 4) > 0.5)).to_sparse())
            self.rows = torch.eye(4).roll(1, 0).to_sparse_csr()

        def forward(self, x):
            own = torch.sparse_coo_tensor(torch.tensor([[0, 0, 2], [1, 1, 3]]), x[0], (4, 4))
            return torch.sparse.mm(self.adjacency, x) + self.rows @ x + torch.spmm(
                own, x
            ), self.adjacency.t().to_dense()

    model = Propagate()
    program = fxhlo.export(model, CALLS[0])
    model.adjacency._values().mul_(2)
    assert_same(program(*CALLS[1]), model(*CALLS[1]))
    model.adjacency = torch.eye(4).to_sparse()
    with pytest.raises(fxhlo.InputError, match="adjacency has been replaced"):
        program(*CALLS[1])


def test_a_custom_op_is_lowered_by_its_body():
    @torch.library.custom_op("habits::swish", mutates_args=())
    def swish(x: torch.Tensor) -> torch.Tensor:
        return x * x.sigmoid()

    swish.register_fake(torch.empty_like)
    assert_matches_eager(lambda x: swish(x) + 1, *CALLS)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "scheme", ["default_dynamic_qconfig", "per_channel_dynamic_qconfig", "float16_dynamic_qconfig"]
)
def test_a_dynamically_quantised_linear(scheme):
    layers = nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 2, bias=False))
    model = torch.ao.quantization.quantize_dynamic(layers, {nn.Linear: getattr(torch.ao.quantization, scheme)})
    assert "tensor<8x3xf32> {" not in assert_matches_eager(model, *CALLS).text()


@pytest.mark.filterwarnings("ignore")
def test_a_fake_quantised_module_observes_its_inputs():
    assert_matches_eager(torch.ao.quantization.FakeQuantize(), *CALLS, (9 * CALLS[0][0],))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("config", "stored"),
    [
        ("Int8WeightOnlyConfig", "i8"),
        ("Int8DynamicActivationInt8WeightConfig", "i8"),
        ("Float8WeightOnlyConfig", "f8E4M3FN"),
        ("IntxWeightOnlyConfig", "i8"),
    ],
)
def test_torchaos_weights_stay_narrow(config, stored):
    quantization = pytest.importorskip("torchao.quantization")
    model, x = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 32)), torch.randn(2, 64)
    quantization.quantize_(model, getattr(quantization, config)())
    program = fxhlo.export(model, (x,))
    assert f"tensor<32x64x{stored}> {{" in program.text()
    assert_same(program(x), model(x))


REFUSED = {
    "the value of a float": lambda x: x * math.gamma(x.sum().item()),
    "random numbers": lambda x: torch.stack([x] * int(torch.randint(1, 3, ()))),
    "real NumPy array": lambda x: torch.tensor(np.vectorize(abs)(x.numpy())),
    "a random number from random.random": lambda x: x + random.random() if x.abs().sum() > 0 else x,
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_captured_gets_one_short_error(cause):
    with pytest.raises(fxhlo.UnsupportedError, match=cause) as raised:
        fxhlo.export(REFUSED[cause], CALLS[0])
    assert "test_habits.py:" in str(raised.value) and len(str(raised.value).splitlines()) <= 3


def test_a_failed_export_prints_nothing():
    script = "import torch, fxhlo; fxhlo.export(lambda x: x if x.sum() > 0 else -x, (torch.ones(2),))"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_lists_of_traced_numbers_as_an_index():
    def marked(x):
        rows, columns = zip(*[(row.argmin() % 2, row.argmax()) for row in x])
        y = x.clone() if x.sum() > 0 else -x
        y[rows, columns] = 0
        return y, x[rows, columns]

    assert_matches_eager(marked, (torch.rand(3, 4),), (-torch.rand(3, 4),))


@pytest.mark.parametrize("flag", [True, False])
def test_a_truth_from_data_that_is_compared_with_a_flag(flag):
    def chosen(x):
        return x + 1 if (x[x > 0].shape[0] > 1) == flag else x - 1

    assert_matches_eager(chosen, (torch.tensor([1.0, 2, -1]),), (torch.tensor([1.0, -2, -1]),))


class Gate(nn.Module):
    def forward(self, x):
        return x * 2 if bool(x.sum() > 0) else x


def test_a_scripted_module_that_branches_on_data():
    x = torch.rand(3)
    assert_matches_eager(nn.Sequential(torch.jit.script(Gate())), (x,), (-x,))


def test_a_loaded_program_takes_a_dataclass_with_slots(tmp_path):
    @dataclasses.dataclass(frozen=True, slots=True)
    class Pair:
        x: torch.Tensor
        y: torch.Tensor

    fxhlo.export(lambda pair: pair.x - pair.y, (pair := Pair(*torch.randn(2, 3)),)).save(tmp_path)
    assert_same(fxhlo.load(tmp_path)(pair), pair.x - pair.y)
