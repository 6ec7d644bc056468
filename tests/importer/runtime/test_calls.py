"""Calling a program: structure, dtypes, and what a wrong call is told."""

import collections
import dataclasses
import gc

import jax
import numpy as np
import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing._internal.two_tensor import TwoTensor

import fxhlo
from fxhlo.backends import pjrt
from fxhlo_maps import hlo
from support import assert_matches_eager, assert_same

Pair = collections.namedtuple("Pair", "left right")


class Nested(nn.Module):
    def forward(self, batch, unused, *, scale, power=1, mask=None):
        y = (batch["x"] - batch["pair"][1]) ** power * scale
        return {"y": y, "parts": [Pair(batch["pair"][0], y), None], "count": 3}


def import_nested():
    args = ({"x": torch.randn(3), "pair": (torch.randn(3), torch.randn(3))}, torch.randn(2))
    kwargs = dict(power=2, mask=None, scale=torch.randn(3))
    return fxhlo.export(Nested(), args, kwargs), args, kwargs


@pytest.fixture(scope="module")
def nested():
    return import_nested()


def test_structure_survives_and_names_bind_in_any_order():
    program, (batch, unused), kwargs = import_nested()  # its own, since keys in another order trace it again
    expected = Nested()(batch, unused, **kwargs)
    assert_same(program(batch, unused, **kwargs), expected)
    assert_same(program(dict(reversed(batch.items())), **dict(reversed(kwargs.items())), unused=unused), expected)
    names = [slot.name for slot in program.signature.arguments]
    assert names == ["batch.x", "batch.pair.0", "batch.pair.1", "unused", "scale"]
    assert [slot.name for slot in program.signature.results] == [
        "output.y",
        "output.parts.0.left",
        "output.parts.0.right",
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(scale=torch.randn(3).double()), r"scale: expected float32\[3\], but got float64\[3\]"),
        (dict(scale=torch.randn(3, 1)), r"scale: expected float32\[3\].*rank 2 instead of 1"),
        (dict(scale=torch.randn(4)), r"scale: expected float32\[3\], but got float32\[4\]"),
        (dict(scale=np.zeros(3, "f4")), "scale: .* a torch tensor, but got a ndarray"),
        (dict(scale=[1.0]), "scale: .* but got a list"),
        (dict(scale=torch.empty(3, device="meta")), "scale: .* but got one on the meta device"),
        (dict(scale=torch.ones(3).to_sparse()), "scale: expected a dense tensor"),
        (dict(power=3), "power: expected 2, which is fixed"),
        (dict(mask=torch.ones(3)), "mask: expected None"),
        (dict(extra=1), "unknown argument extra"),
        (dict(unused=torch.ones(2)), "got unused twice"),
    ],
)
def test_wrong_keyword(nested, change, message):
    program, args, kwargs = nested
    with pytest.raises(fxhlo.InputError, match=message):
        program(*args, **kwargs | change)


def test_wrong_structure(nested):
    program, (batch, unused), kwargs = nested
    with pytest.raises(fxhlo.InputError, match="batch: expected a dict that holds batch.x, batch.pair.0"):
        program({"x": batch["x"]}, unused, **kwargs)
    with pytest.raises(fxhlo.InputError, match="unused is missing"):
        program(batch, **kwargs)
    with pytest.raises(fxhlo.InputError, match="got 3 positional"):
        program(batch, unused, unused, **kwargs)


def test_dataclass_and_number_outputs():
    @dataclasses.dataclass
    class Result:
        doubled: torch.Tensor
        rows: int
        total: float

    torch.export.register_dataclass(Result)
    calls = [(torch.ones(n, 2),) for n in (3, 5)]
    assert_matches_eager(lambda x: Result(x * 2, x.shape[0], x.sum().item()), *calls, dynamic_shapes=({0: "n"},))


def test_every_dtype_crosses_unchanged():
    tensors = [torch.tensor([[0, 1, 3]]).to(dtype) for dtype in hlo.DTYPES if dtype != torch.float4_e2m1fn_x2]  # a pair
    tensors += [torch.tensor(2**62 + 1), torch.tensor(1 + 2**-50, dtype=torch.float64), torch.empty(0, 2)]
    program = fxhlo.export(lambda xs: [x.clone() for x in xs], (tensors,))
    for given, returned in zip(tensors, program(tensors), strict=True):
        assert (returned.dtype, returned.tolist()) == (given.dtype, given.tolist())
        assert returned.numel() == 0 or returned.data_ptr() != given.data_ptr()
    assert not jax.config.jax_enable_x64


def test_inputs_are_read_by_value_whatever_their_layout():
    program = fxhlo.export(lambda x: x + 1, (torch.randn(3, 1, 4, dtype=torch.complex64),))
    base = torch.randn(4, 5, 7, dtype=torch.complex64, requires_grad=True)
    for x in (
        base[:, :1, :3].permute(2, 1, 0),
        base[0, 0, 0].expand(3, 1, 4),
        base.flatten()[1:13].view(3, 1, 4).conj(),
    ):
        assert_same(program(x), x.detach() + 1)


@pytest.mark.parametrize("offset", [0, 1], ids=["aligned", "misaligned"])
def test_a_repeated_call_sees_new_values_and_gives_new_results(offset):
    program = fxhlo.export(lambda x: (x, x + 1), (torch.ones(4),))
    buffers = [torch.zeros(5)[offset : offset + 4] for _ in range(2)]
    results = [program(buffers[step // 3 % 2].fill_(step)) for step in range(9)]
    assert [(same.tolist(), more.tolist()) for same, more in results] == [([n] * 4, [n + 1] * 4) for n in range(9)]


def test_a_repeated_call_notices_another_view_of_the_same_memory():
    x = torch.randn(3, 3, dtype=torch.complex64)
    program = fxhlo.export(lambda x: x + 1, (x,))
    for view in (x.t(), x.conj(), torch._neg_view(x), x[0].expand(3, 3), x.detach().requires_grad_()):
        for each in (x, x, view, view):
            assert_same(program(each), each.detach() + 1)
    for wrong in ((x[:2],), (x.view(torch.float64),), (x.to("meta"),), (x, x), (), (3,)):
        program(x), program(x)
        with pytest.raises(fxhlo.InputError):
            program(*wrong)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_tensor_that_xla_could_not_read_is_refused():
    x = torch.ones(2, 3)
    program = fxhlo.export(lambda x: x + 1, (x,))
    for wrong, cause in ((torch.nested.nested_tensor(list(x)), "nested"), (TwoTensor(x, x), "no memory of its own")):
        program(x), program(x)
        with pytest.raises(fxhlo.InputError, match=f"x: expected a dense tensor .* {cause}"):
            program(wrong)


def test_a_repeated_call_keeps_no_large_tensor_alive():
    program, large = fxhlo.export(lambda x: x + 1, (torch.ones(4),)), torch.ones(2**20)
    memory = StorageWeakRef(large.untyped_storage())
    for x in (torch.ones(4), large[:4], large[:4]):
        program(x)
    del large, x
    gc.collect()
    assert memory.expired()


def test_one_tensor_given_twice_is_still_two_inputs():
    x = torch.randn(3)
    assert_same(fxhlo.export(lambda a, b: a - 2 * b, (x, x))(x, x + 1), x - 2 * (x + 1))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(5, 4), nn.Linear(4, 5, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("shift", torch.randn(5, 2)[:, 1], persistent=False)
        self.small, self.large = torch.randn(5), torch.randn(300)

    def forward(self, ids):
        return self.head(self.embed(ids)) + self.shift + self.small + self.large[:5]


def test_arguments_are_weights_then_inputs_and_tied_weights_appear_once():
    model, ids = Tied(), torch.tensor([0, 4])
    program = assert_matches_eager(model, (ids,))
    slots = [(slot.name, slot.role) for slot in program.signature.arguments]
    assert slots == [("embed.weight", "parameter"), ("shift", "buffer"), ("large", "constant"), ("ids", "input")]
    for array, tensor in zip(program.arguments(ids), (model.embed.weight, model.shift, model.large, ids), strict=True):
        assert (array.dtype, array.tolist()) == (tensor.detach().numpy().dtype, tensor.tolist())
    assert list(program.weights) == list(model.state_dict())


def test_weights_go_to_the_device_once_and_again_only_when_changed(monkeypatch):
    model, x = nn.Linear(3, 2), torch.randn(4, 3)
    program, moved, put = fxhlo.export(model, (x,)), [], pjrt.Pjrt.put_weight
    monkeypatch.setattr(pjrt.Pjrt, "put_weight", lambda *args, **kwargs: moved.append(args[1]) or put(*args, **kwargs))
    program(x), program(x)
    assert moved == ["weight", "bias"]
    nn.init.ones_(model.bias)
    assert_same(program(x), model(x).detach())
    assert moved[2:] == ["bias"]


def test_device_option():
    x = torch.randn(2)
    assert_same(fxhlo.export(torch.sin, (x,), device="cpu")(x), x.sin())
    with pytest.raises(fxhlo.Error, match="no PJRT device 'abacus'"):
        fxhlo.export(torch.sin, (x,), device="abacus")(x)


def test_same_program_same_bytes():
    def build():
        return fxhlo.export(Tied(), (torch.tensor([0, 4]),), dynamic_shapes=({0: "n"},))

    first, _, second = build(), torch.manual_seed(torch.initial_seed()), build()
    assert first.bytecode() == second.bytecode()
    assert first.text(locations=True) == second.text(locations=True)


def test_rounding_through_half_precision_is_kept():
    assert_matches_eager(lambda x: x.bfloat16().float() * 3, (torch.randn(64),), rtol=0, atol=0)


@pytest.mark.parametrize("entry", [fxhlo.export, fxhlo.check])
def test_a_wrong_way_to_import(entry):
    model, x = nn.ReLU(), torch.ones(2)
    for args, options, message in (
        ((model, {"input": x}), {}, "arguments by name go in kwargs"),
        ((model, (x,), x), {}, "kwargs is a dict"),
        ((nn.ReLU, (x,)), {}, "not the class ReLU"),
        ((model, (x,)), {"weight": "constants"}, "no option weight; the options are .*weights"),
    ):
        with pytest.raises(TypeError, match=message):
            entry(*args, **options)


def test_a_sample_of_another_shape_is_not_saved(nested, tmp_path):
    program, args, kwargs = nested
    with pytest.raises(fxhlo.InputError, match=r"output.y has the shape \[3\], but the expected one has \[2\]"):
        program.save(tmp_path / "saved", args, kwargs, expected=Nested()(*args, **kwargs) | {"y": torch.ones(2)})


def test_names_that_would_meet():
    with pytest.raises(fxhlo.UnsupportedError, match="both be named output.a.b"):
        fxhlo.export(lambda x: {"a.b": x + 1, "a": {"b": x + 2}}, (torch.ones(1),))
    program = fxhlo.export(lambda count0: count0.nonzero(), (torch.ones(2),))
    assert [slot.name for slot in program.signature.arguments] == ["count0", "count0_"]
