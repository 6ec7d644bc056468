"""Torch's wrappers around a body or a custom op, by every way in."""

import pytest
import torch
from torch._higher_order_ops import hints_wrapper

import fxhlo
from fxhlo.bridges.torch_compile import backend
from support import assert_matches_eager, assert_same


@torch.compiler.nested_compile_region
def block(x):
    return x.sin() * x.shape[0]


@torch.library.custom_op("wrappers::scale_", mutates_args=("out",))
def scale_(x: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    return out.mul_(x) + 1


scale_.register_fake(lambda x, out: out.new_empty(out.shape))


@torch.library.triton_op("wrappers::wave", mutates_args=())
def wave(x: torch.Tensor) -> torch.Tensor:
    return x.cos() + 1


def writing(x):
    y = x.T * 2
    return scale_(x[:, 0], y[1]), scale_(x[1:].T, y[:, 1:]), scale_(x.T, y), y


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


WRAPPED = {
    "hints_wrapper": lambda x: hints_wrapper(lambda a: a.sin() + 1, (x,), {}, hints={"unroll": 2}),
    "invoke_subgraph": lambda x: block(block(x)),
    "auto_functionalized": writing,
    "wave": lambda x: wave(x) * 2,
}


@pytest.mark.parametrize("name", WRAPPED)
def test_in_a_model(name):
    function, calls = WRAPPED[name], [(torch.rand(3, 2),), (-torch.rand(4, 2),)]
    assert_matches_eager(function, *calls, dynamic_shapes=({0: "n"},))
    assert_matches_eager(lambda x: function(x if x.sum() > 0 else -x), *calls, dynamic_shapes=({0: "n"},))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [*WRAPPED][:3])
def test_in_an_exported_program(name):
    shapes, x = ({0: torch.export.Dim.DYNAMIC},), torch.rand(5, 2)
    exported = torch.export.export(Calling(WRAPPED[name]), (torch.rand(3, 2),), dynamic_shapes=shapes, strict=True)
    exported = exported.run_decompositions({})
    assert name in exported.graph_module.code
    assert_same(fxhlo.import_program(exported)(x), WRAPPED[name](x))


@pytest.mark.parametrize("name", WRAPPED)
def test_under_torch_compile(name):
    x = torch.rand(3, 2)
    assert_same(torch.compile(WRAPPED[name], backend=backend, fullgraph=True)(x), WRAPPED[name](x))
