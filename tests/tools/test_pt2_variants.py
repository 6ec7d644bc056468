"""`.pt2` files that `torch.export.load` refuses here. They are made by editing what this torch writes."""

import io
import json
import re
import zipfile

import pytest
import torch
from torch._export.serde import serialize
from torch.export.pt2_archive._package import package_pt2

from fxhlo_tools.sources import pt2
from support import assert_same


class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("shift", torch.randn(4))
        self.scale = torch.randn(4)

    def forward(self, x):
        y = super().forward(x).clamp(None, 1) * self.scale + self.shift
        return y[:, torch.arange(3, device=x.device)].flatten()


MODEL, X = Net(), torch.randn(2, 4)


@pytest.fixture(scope="module")
def program():
    return torch.export.export(MODEL, (X,), dynamic_shapes=({0: torch.export.Dim("batch")},))


def members_of(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zipped(members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return file.getvalue()


def current(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    return members_of(file.getvalue())


def flat(program):
    """The layout before torch 2.8."""
    artifact = serialize.serialize(program)
    pickles = {
        f"serialized_{part}.pt": getattr(artifact, part) for part in ("state_dict", "constants", "example_inputs")
    }
    return {"serialized_exported_program.json": artifact.exported_program, "version": b"8.2", **pickles}


def on_cuda(name, data):
    """The 99th card is missing on every machine."""
    if name.endswith(".json"):
        return data.replace(b'{"type": "cpu", "index": null}', b'{"type": "cuda", "index": 99}')
    if name.endswith(".pt"):
        return zipped({key: each.replace(b"\3\0\0\0cpu", b"\7\0\0\0cuda:99") for key, each in members_of(data).items()})
    return data


def in_schema(major):
    def older(entry):
        if "as_none" in entry:
            return {"as_none": []}
        if "expr_str" in entry:
            return entry | {"expr_str": re.sub(r"Symbol\('(\w+)'[^)]*\)", r"\1", entry["expr_str"])}
        if "schema_version" in entry:
            return entry | {"schema_version": {"major": major, "minor": 1}, "dialect": "ATEN"}
        return {key: value for key, value in entry.items() if key not in ("kind", "is_hop_single_tensor_return")}

    def edit(name, data):
        return json.dumps(json.loads(data, object_hook=older)).encode() if name.endswith(".json") else data

    return edit


def written(folder, members, edit):
    (folder / "net.pt2").write_bytes(zipped({name: edit(name, data) for name, data in members.items()}))
    return folder / "net.pt2"


@pytest.mark.parametrize("layout", [current, flat])
@pytest.mark.parametrize("edit", [on_cuda, in_schema(7)], ids=["cuda", "older"])
def test_other_devices_and_older_schemas(tmp_path, program, layout, edit):
    path = written(tmp_path, layout(program), edit)
    with pytest.raises((AssertionError, RuntimeError)):
        torch.export.load(path)
    model, x = pt2.load(path), torch.randn(5, 4)
    assert_same(model.args, (X,))
    assert_same(model.program()(x), MODEL(x))


@pytest.mark.parametrize(("major", "cause"), [(2, "the oldest we read is 3"), (99, "does not match")])
def test_schemas_that_are_too_old_or_too_new(fxhlo_command, tmp_path, program, major, cause):
    fxhlo_command("dump", written(tmp_path, flat(program), in_schema(major))).assert_one_line(2, cause)


def test_named_models(fxhlo_command, tmp_path, program):
    tanh = torch.export.export(torch.nn.Tanh(), (X,))
    package_pt2(str(tmp_path / "one.pt2"), exported_programs={"encoder": tanh})
    package_pt2(str(tmp_path / "two.pt2"), exported_programs={"encoder": program, "decoder": tanh})
    assert "stablehlo.tanh" in fxhlo_command("dump", "one.pt2").out
    assert fxhlo_command("dump", "two.pt2:decoder") == fxhlo_command("dump", "one.pt2")
    for name in ("two.pt2", "two.pt2:other"):
        fxhlo_command("dump", name).assert_one_line(2, "holds encoder, decoder", "two.pt2:encoder")
