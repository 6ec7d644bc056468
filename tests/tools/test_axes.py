"""`--dynamic`, `--size`, `--at` and `--dtype`."""

import re

import pytest
import torch

import fxhlo
from fxhlo_tools.flags import Place
from fxhlo_tools.model import Model


def input_types(dump, count=2):
    """The types of the last arguments of @main, which are the user's."""
    return re.findall(r"%\w+: tensor<(\w*[^>]*)>", dump.partition("@main")[2].partition("->")[0])[-count:]


@pytest.fixture
def checked_shapes(monkeypatch):
    """The shapes of the inputs of each call that `fxhlo.check` is asked to make."""
    calls, check = [], fxhlo.check

    def spy(model, args, kwargs, *, more_inputs, **options):
        calls.extend([tuple(tensor.shape) for tensor in inputs] for inputs, _ in [(args, kwargs), *more_inputs])
        return check(model, args, kwargs, more_inputs=more_inputs, **options)

    monkeypatch.setattr(fxhlo, "check", spy)
    return calls


@pytest.mark.parametrize(
    ("flags", "types"),
    [
        ("", ["2x5x4xf32", "2x1x3xf32"]),
        ("--dynamic batch,length", ["?x?x4xf32", "?x1x3xf32"]),
        ("--dynamic x:-2=length", ["2x?x4xf32", "2x1x3xf32"]),
        ("--dynamic x:0=n --dynamic scale:0=n --size x:1=9", ["?x9x4xf32", "?x1x3xf32"]),
        ("--size x:0=1,scale:0=1 --dtype bfloat16", ["1x5x4xbf16", "1x1x3xbf16"]),
    ],
)
def test_flags_shape_the_signature(fxhlo_command, source, flags, types):
    assert input_types(fxhlo_command("dump", source(), *flags.split()).out) == types


def test_check_runs_every_size(fxhlo_command, source, checked_shapes):
    result = fxhlo_command("check", source(), "--dynamic", "batch,length", "--at", "batch=3", "--at", "x:1=2,batch=7")
    assert (result.status, result.err) == (0, "")
    assert checked_shapes == [[(2, 5, 4), (2, 1, 3)], [(3, 5, 4), (3, 1, 3)], [(7, 2, 4), (7, 1, 3)]]


def test_check_says_when_it_ran_one_size_only(fxhlo_command, source):
    assert "--at batch=3" in fxhlo_command("check", source(), "--dynamic", "batch").err


def test_an_example_of_size_one_can_be_dynamic(fxhlo_command, source, checked_shapes):
    model = source("def build(): return Net(), (torch.randn(1, 4), torch.randn(()))")
    assert fxhlo_command("check", model, "--dynamic", "batch", "--at", "batch=6").status == 0
    assert [shapes[0] for shapes in checked_shapes] == [(2, 4), (1, 4), (6, 4)]


def test_a_functions_own_dynamic_shapes_name_the_axes(fxhlo_command, source, checked_shapes):
    model = source("""
        class Join(torch.nn.Module):
            def forward(self, x, y, z):
                return x[1:] + y, z * 2

        def build():
            n = torch.export.Dim("n", min=2, max=20)
            shapes = {"x": {0: n + 1}, "y": [n], "z": {0: torch.export.Dim.AUTO}}
            return Join(), (torch.randn(4), torch.randn(3), torch.randn(2)), None, shapes
    """)
    assert fxhlo_command("check", model, "--at", "n=8,z:0=5").status == 0
    assert checked_shapes[1] == [(9,), (8,), (5,)]
    fxhlo_command("dump", model, "--dynamic", "batch").assert_one_line(2, "its own dynamic shapes")


def test_a_size_that_the_model_pins_is_an_error(fxhlo_command, source):
    result = fxhlo_command("dump", source(), "--dynamic", "x:2=width")
    assert (result.status, result.out) == (1, "")
    assert "Traceback" not in result.err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--dynamic y:0=batch", "no input is called y; the inputs are x [2, 5, 4], scale [2, 1, 3]"),
        ("--dynamic x:3=batch", "x has no axis 3"),
        ("--dynamic a,b,c,d", "no input has an axis 3 to call d"),
        ("--dynamic x:0=n,x:1=n", "n names both x:0, of size 2, and x:1, of size 5"),
        ("--size batch=3", "no axis is called batch"),
        ("--at batch=3", "add --dynamic batch"),
        ("--dynamic batch --at length=3", "the dynamic axes are batch (x:0 scale:0)"),
    ],
)
def test_a_wrong_axis_is_explained(fxhlo_command, source, flags, cause):
    fxhlo_command("check", source(), *flags.split()).assert_one_line(2, cause)


def test_nested_inputs_have_dotted_names_and_stay_valid_when_resized():
    class Nested(torch.nn.Module):
        def forward(self, batch, *rest, flag): ...

    ids = torch.tensor([[5, 6, 7], [8, 9, 10]])
    model = Model(Nested(), ({"ids": ids, "pair": (torch.ones(2), 3)}, torch.ones(4)), {"flag": torch.ones(1)})
    assert list(model.tensors()) == ["batch.ids", "batch.pair.0", "rest_0", "flag"]

    (batch, _), _ = model.with_dynamic([(Place("batch.ids", 1), "length")]).inputs_at({"length": 9})
    assert batch["ids"].shape == (2, 9) and set(batch["ids"][0].tolist()) == {5, 6, 7}
    assert batch["pair"][1] == 3
