"""The folder for torch_xla, read here the way that its loader reads it."""

import json
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

import fxhlo
from support import assert_same

KEYS = {"name", "stablehlo_version", "input_signature", "output_signature", "input_locations", "unused_inputs"}
KEYS |= {"input_pytree_spec", "output_pytree_spec"}


def run(folder, *args, **kwargs):
    meta = json.loads((folder / "functions/forward.meta").read_bytes())
    assert meta.keys() == KEYS and (meta["name"], meta["stablehlo_version"]) == ("forward", "0.0.0")
    inputs = pytree.treespec_loads(meta["input_pytree_spec"]).flatten_up_to((args, kwargs))
    constants = [np.load(path) for path in sorted((folder / "constants").iterdir(), key=lambda path: int(path.name))]
    data = {path.name: np.load(path) for path in (folder / "data").iterdir()}
    arrays = []
    for place in meta["input_locations"]:
        assert place.keys() == {"type_", "position", "name"}
        holder = {"parameter": data, "constant": constants, "input_arg": inputs}[place["type_"]]
        arrays.append(np.asarray(holder[place["name" if holder is data else "position"]]))
    results = fxhlo.backends.run((folder / "functions/forward.bytecode").read_bytes(), arrays)
    for side, key in ((arrays, "input_signature"), (results, "output_signature")):
        assert meta[key] == [{"shape": list(x.shape), "dtype": x.dtype.name, "dynamic_dims": []} for x in side]
    return pytree.treespec_loads(meta["output_pytree_spec"]).unflatten(map(torch.tensor, results))


Pair = namedtuple("Pair", "a b")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.plain = nn.Linear(300, 2), torch.randn(300)
        self.register_buffer("scale", torch.tensor(3))
        self.register_buffer("hidden", torch.randn(2), persistent=False)

    def forward(self, flag, pair, unused, *, shift):
        y = self.linear(pair[0] * self.plain) * self.scale + self.hidden
        return {"y": y + shift, "rest": Pair(y.argmax(), pair[1] + 1)}


def test_weights_constants_and_nested_inputs_find_their_places(tmp_path):
    model, args = Model(), (True, [torch.randn(300), torch.randn(3)], torch.ones(1))
    kwargs = {"shift": torch.randn(2)}
    fxhlo.export(model, args, kwargs).save(tmp_path, format="torch-xla", target_version="1.0.0")
    expected = model(*args, **kwargs)
    assert_same(run(tmp_path, *args, **kwargs), expected | {"rest": tuple(expected["rest"])})
    assert {path.name for path in (tmp_path / "data").iterdir()} == model.state_dict().keys()
    assert "func.func @main" in (tmp_path / "functions/forward.mlir").read_text()
    with pytest.raises(fxhlo.ArchiveError, match="torch-xla format"):
        fxhlo.load(tmp_path)


def test_a_specialised_program_replaces_an_earlier_save(saved):
    def function(x):
        return x[: torch.sym_int(0.7 * x.shape[0])] * 2

    program, x = fxhlo.export(function, (torch.ones(10),), dynamic_shapes=[{0: "n"}]), torch.randn(6)
    assert program.signature.arguments[-1].role == "size"
    program.specialize(n=6).save(saved, format="torch-xla")
    assert_same(run(saved, x), function(x))
    fxhlo.export(function, (x,)).save(saved, format="torch-xla")
    assert_same(run(saved, x), function(x))
    assert {path.name for path in saved.iterdir()} == {"functions", "data", "constants", "manifest.json"}


def test_what_the_format_has_no_place_for(linear, tmp_path):
    x = torch.ones(2, 4)
    programs = {
        "size ranges": linear,
        "state updates, and the program updates running_mean": fxhlo.export(nn.BatchNorm1d(4), (x,)),
        "state updates, and the program updates random_state": fxhlo.export(nn.Dropout(), (x,)),
        "bfloat16 weights": fxhlo.export(nn.Linear(4, 1).bfloat16(), (x.bfloat16(),)),
        "weights on the meta device": fxhlo.export(nn.Linear(4, 1, device="meta"), (x.to("meta"),)),
        "sizes that depend on data": fxhlo.export(lambda x: x[x > 0], (x,)),
        "outputs that are not tensors": fxhlo.export(lambda x: (x + 1, None), (x,)),
    }
    for cause, program in programs.items():
        with pytest.raises(fxhlo.ArchiveError, match=f"has no place for {cause}"):
            program.save(tmp_path / "saved", format="torch-xla")
    assert list(tmp_path.iterdir()) == []


def test_the_loader_can_read_the_version_and_mistakes_no_name(tmp_path):
    class Named(nn.Module):
        def __init__(self):
            super().__init__()
            self.constant, self.parameter, self.other = (nn.Parameter(torch.randn(2)) for _ in range(3))

        def forward(self, x):
            return x * self.constant + self.parameter - self.other

    model, x = Named(), torch.randn(2)
    fxhlo.export(model, (x,)).save(tmp_path, format="torch-xla")
    assert_same(run(tmp_path, x), model(x))
    assert [path.name for path in (tmp_path / "data").iterdir()] == ["other"]
    assert b"StableHLO_v1.13.1" in (tmp_path / "functions/forward.bytecode").read_bytes()
