"""Bytecode for an older StableHLO."""

import json

import pytest
import torch
import torch.nn.functional as F

import fxhlo
from support import assert_same

aten = torch.ops.aten


def run(bytecode, program, *args):
    return tuple(map(torch.tensor, fxhlo.backends.run(bytecode, program.arguments(*args))))


@pytest.mark.parametrize("version", ["0.9.0", "1.0.0", "1.5.0"])
def test_ops_that_came_later_are_written_out(version):
    def function(x, index):
        return x.tan(), x.gather(1, index), x.scatter_add(1, index, x), F.conv1d(x, x.t()[:, :, None])

    args = (torch.randn(3, 4), torch.randint(4, (3, 4)))
    program = fxhlo.export(function, args)
    before, bytecode = program.text(), program.bytecode(target_version=version)
    assert f"StableHLO_v{version}".encode() in bytecode[:40]
    assert_same(run(bytecode, program, *args), function(*args))
    assert program.text() == before


def test_the_op_that_prevents_a_version_is_named_with_its_line(tmp_path):
    x = torch.ones(2)
    program = fxhlo.export(lambda x: F.gelu(x), (x,), composites=[aten.gelu])
    cause = r"StableHLO 0\.9\.0 cannot express stablehlo\.composite \(.*test_versions\.py:\d+\)"
    with pytest.raises(fxhlo.UnsupportedError, match=cause):
        program.bytecode(target_version="0.9.0")
    with pytest.raises(fxhlo.UnsupportedError, match=cause):
        program.save(tmp_path / "saved", target_version="0.9.0")
    assert list(tmp_path.iterdir()) == []
    with pytest.raises(fxhlo.UnsupportedError, match="cannot express an argument or result of @main"):
        fxhlo.export(lambda x: x.float(), (x.to(torch.float8_e4m3fnuz),)).bytecode(target_version="0.9.0")


def test_a_saved_program_of_an_older_version_keeps_its_dynamic_shapes(tmp_path):
    def function(x, index):
        return x.tan().gather(1, index).flatten()

    calls = [(torch.rand(n, 4), torch.randint(4, (n, 2))) for n in (3, 5)]
    program = fxhlo.export(function, calls[0], dynamic_shapes=[{0: "n"}] * 2, composites=[aten.tan])
    program.save(tmp_path, target_version="1.0.0")
    assert json.loads((tmp_path / "manifest.json").read_bytes())["stablehlo_version"] == "1.0.0"
    assert_same(fxhlo.load(tmp_path)(*calls[1]), function(*calls[1]))


@pytest.mark.parametrize("version", ["", "1.0", "v1.0.0", "0.1.0", "99.0.0", "1.0.0}", 1])
def test_what_is_no_version(version):
    with pytest.raises(ValueError, match="must be a StableHLO version from 0.9.0 to"):
        fxhlo.export(torch.sin, (torch.ones(1),)).bytecode(target_version=version)
