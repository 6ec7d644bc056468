"""A loaded program is the program that was saved."""

import json
import subprocess
import sys
from collections import namedtuple
from dataclasses import dataclass
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.export import Dim

import fxhlo
from fxhlo.archive import folder, samples
from fxhlo.backends import pjrt
from support import assert_same


@pytest.fixture
def reloaded(tmp_path):
    def reload(program, *args, **settings):
        program.save(tmp_path / "saved", *args, **settings)
        loaded = fxhlo.load(tmp_path / "saved")
        assert loaded.signature == program.signature
        assert loaded.bytecode() == program.bytecode()
        return loaded

    return reload


Reading = namedtuple("Reading", "scores calls")


class Counting(nn.Module):
    """The model in format_1 and format_2. It has something for each part of the manifest."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(5, 2), nn.Linear(2, 5, bias=False)
        self.table.weight = self.head.weight = nn.Parameter(torch.arange(10.0).view(5, 2))
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("offset", torch.tensor(0.5), persistent=False)

    def forward(self, batch, mode):
        self.calls += 1
        pairs = self.table(batch["ids"]).view(2, -1, 2).sum(0)
        return Reading(self.head(pairs) * self.calls + self.offset, self.calls.clone()), mode


def import_counting(model):
    return fxhlo.export(model, ({"ids": torch.arange(8) % 5}, "fast"), dynamic_shapes=[{"ids": {0: "n"}}, None])


IN_ANOTHER_PROCESS = """
import json, sys
import torch, fxhlo

def forbid(event, arguments):
    assert event not in ("pickle.find_class", "os.system", "subprocess.Popen"), (event, arguments)
    assert event != "compile" or "scores" not in str(arguments[0]), "a name from the manifest is evaluated"

fxhlo.export(torch.sin, (torch.ones(1),))(torch.ones(1))  # torch's lazy imports come first
sys.addaudithook(forbid)
program = fxhlo.load(sys.argv[1])
readings = [program({"ids": torch.arange(n) % 5}, "fast")[0] for n in (4, 10)]
print(json.dumps([[each.scores.tolist(), each.calls.item()] for each in readings]))
"""


def test_dynamic_shapes_and_state_in_a_process_without_the_models_code(tmp_path):
    model = Counting()
    program = import_counting(model)
    for each in (program, model):
        each({"ids": torch.tensor([1, 2, 3, 4])}, "fast")
    program.save(tmp_path / "saved")
    command = [sys.executable, "-c", IN_ANOTHER_PROCESS, "saved"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    readings = [model({"ids": torch.arange(n) % 5}, "fast")[0] for n in (4, 10)]
    assert json.loads(result.stdout) == [[each.scores.tolist(), each.calls.item()] for each in readings]


@pytest.mark.parametrize("version", [1, 2])
def test_a_folder_of_each_format_opens(version):
    """Never write those folders again: they stand for the ones that users hold. A new format gets a new folder."""
    path = Path(__file__).parent / f"format_{version}"
    assert json.loads((path / "manifest.json").read_bytes())["format_version"] == version
    program, model = fxhlo.load(path), Counting()
    model.calls += 1  # it was called once before it was saved
    torch.testing.assert_close(program.weights, model.state_dict())
    for n in (6, 10):
        batch = {"ids": torch.arange(n) % 5}
        (ours, mode), (theirs, _) = program(batch, "fast"), model(batch, "fast")
        assert_same((ours.scores, ours.calls, mode), (*theirs, "fast"))
    for ids, mode, cause in [([1] * 5, "fast", "Mod"), ([1] * 4, "slow", "fixed"), ([5] * 4, "fast", "out of range")]:
        with pytest.raises(fxhlo.InputError, match=cause):
            program({"ids": torch.tensor(ids)}, mode)
    program.reset()
    sample = folder.read(path).sample
    torch.testing.assert_close(samples.run(program._runtime, sample.inputs), sample.outputs)


def test_other_tools_can_read_the_files(tmp_path):
    program = import_counting(Counting())
    args = ({"ids": torch.arange(4)}, "fast")
    program.save(tmp_path, args)
    assert program.weights["calls"] == 0, "the sample's call is made on a copy"
    assert (tmp_path / "module.mlirbc").read_bytes() == program.bytecode()
    assert (tmp_path / "module.mlir").read_text() == program.text()
    manifest = json.loads((tmp_path / "manifest.json").read_bytes())
    weights = safetensors.torch.load_file(tmp_path / "weights.safetensors")
    assert_same({name: weights[holder] for name, holder in manifest["state_dict"].items()}, dict(program.weights))
    assert len(weights) == 2, "tied weights are stored once"
    assert manifest["arguments"][-1] == {"name": "batch.ids", "role": "input", "dtype": "int64", "shape": ["n"]}
    assert manifest["state"] == {"calls": 2} and "n" in manifest["ranges"] and manifest["guards"]
    outputs = safetensors.torch.load_file(tmp_path / "sample_outputs.safetensors")
    assert_same(outputs["output.0.scores"], Counting()(*args)[0].scores)


def test_the_same_program_gives_the_same_folder(tmp_path):
    for name in "ab":
        import_counting(Counting()).save(tmp_path / name)
    fxhlo.load(tmp_path / "a").save(tmp_path / "c")
    a, b, c = ({path.name: path.read_bytes() for path in (tmp_path / name).iterdir()} for name in "abc")
    assert a == b == c


def test_a_folder_does_not_tell_where_the_models_code_lay(tmp_path):
    def pick(x, index):
        return x[index].view(2, -1) if x.shape[0] > 1 else x

    args = torch.ones(4), torch.arange(4)
    fxhlo.export(pick, args, dynamic_shapes=[{0: "n"}, {0: "m"}]).save(tmp_path, args)
    saved = b"".join(path.read_bytes() for path in tmp_path.iterdir())
    assert b"test_round_trip.py:" in saved and bytes(Path(__file__).parent) not in saved


def test_every_kind_of_size(reloaded):
    def function(x, y, k):
        ends = x[: torch.sym_int(0.7 * x.shape[0])], x[1::3], x[:7], x.view(-1, 2).sum(1) * y[1:]
        return *ends, x[x > 0], y.new_ones(k, k), y.shape[0] // 2

    n = Dim("n", min=4, max=20)
    example, shapes = (torch.randn(12), torch.randn(7), 3), [{0: 2 * n}, {0: n + 1}, Dim.DYNAMIC]
    program = reloaded(fxhlo.export(function, example, dynamic_shapes=shapes), example)
    for size in (5, 20):
        args = (torch.randn(2 * size), torch.randn(size + 1), size)
        assert_same(program(*args), function(*args))
    with pytest.raises(fxhlo.InputError, match="from 4 to 20"):
        program(torch.randn(42), torch.randn(22), 2)
    assert_same(reloaded(program.specialize(n=20))(*args), function(*args))


def test_every_kind_of_weight(reloaded):
    class Holder(nn.Module):
        def __init__(self):
            super().__init__()
            whole = torch.randn(4, 6)
            views = {"first": whole[:2], "second": whole[2:], "strided": whole.t(), "expanded": whole[0].expand(2, 6)}
            odd = {"empty": torch.ones(0, 2), "scalar": torch.tensor(2.0), 'na/me "é"\n': torch.ones(1)}
            dtypes = "bool uint8 int64 float16 bfloat16 float64 complex64 complex128 float8_e4m3fn float8_e5m2".split()
            for name, tensor in (views | odd | {f"as_{x}": whole.abs().to(getattr(torch, x)) for x in dtypes}).items():
                self.register_buffer(name, tensor)
            self.large = torch.randn(300)

        def forward(self, x):
            return x * self.large, self.strided + 1, self.as_complex128 * 2

    model, x = Holder(), torch.randn(300)
    program = reloaded(fxhlo.export(model, (x,)))
    assert_same(dict(program.weights), dict(model.state_dict()), rtol=0, atol=0)
    assert_same(program(x), model(x))


@pytest.mark.parametrize(
    "options",
    [
        {"weights": "constants"},
        {"target": "narrow"},
        {"target": "tiled"},
        {"composites": [nn.Embedding], "checks": True},
    ],
    ids=str,
)
def test_options_leave_their_mark(reloaded, options):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(6, 1).double()

        def forward(self, ids):
            return self.table(ids + 1).expand(-1, 3), ids * 2

    model, ids = Model(), torch.tensor([0, 4, 2])
    program = reloaded(fxhlo.export(model, (ids[:2],), dynamic_shapes=[{0: "n"}], **options), (ids,))
    assert_same(program(ids), model(ids))
    assert_same(program.weights["table.weight"].float(), model.table.weight.float())
    if options.get("checks"):
        with pytest.raises(fxhlo.InputError, match="aten.embedding"):
            program(ids + 1)


def test_random_numbers_and_writes_go_on_where_they_were(reloaded):
    program = fxhlo.export(lambda x: x.add_(torch.rand_like(x)).sum(), (torch.zeros(3),))
    program(torch.zeros(3))
    torch.manual_seed(1)
    loaded, ours, theirs = reloaded(program), torch.zeros(3), torch.zeros(3)
    assert_same((loaded(ours), ours), (program(theirs), theirs), rtol=0, atol=0)
    assert ours.all()


def test_a_training_step_goes_on_where_it_was(reloaded):
    class Loss(nn.Linear):
        def forward(self, x):
            return super().forward(x).square().mean()

    model, x = Loss(3, 2), torch.randn(4, 3)
    step = fxhlo.export_training_step(model, torch.optim.Adam(model.parameters(), lr=0.1), (x,))
    step(x)
    loaded = reloaded(step)
    assert_same([loaded(x) for _ in range(3)], [step(x) for _ in range(3)], rtol=0, atol=0)


@dataclass
class Batch:
    x: torch.Tensor
    extra: torch.Tensor | None = None


torch.export.register_dataclass(Batch, serialized_type_name="round_trip.Batch")


def test_a_models_own_classes_are_used_if_they_are_known_and_stood_in_for_if_not(reloaded, tmp_path, monkeypatch):
    def function(batch, *, scale):
        return Batch(batch.x * scale), {3: None, "peak": batch.x.max(0)}

    x = torch.randn(2)
    program = reloaded(fxhlo.export(function, (Batch(x),), {"scale": float("inf")}))
    assert_same(program(Batch(x), scale=float("inf")), function(Batch(x), scale=float("inf")))

    monkeypatch.delitem(torch.utils._pytree.SUPPORTED_NODES, Batch)
    for batch in (Batch(x), {"x": x}):
        record, _ = fxhlo.load(tmp_path / "saved")(batch, scale=float("inf"))
        assert record.x is record["x"] is record[0] and record.x.equal(x * float("inf"))
    with pytest.raises(fxhlo.InputError, match="differ in y"):
        fxhlo.load(tmp_path / "saved")({"x": x, "y": x}, scale=float("inf"))


def test_load_takes_a_device_and_a_cache(saved, linear, tmp_path, monkeypatch):
    x = torch.randn(5, 4)
    expected = linear(x)
    assert_same(fxhlo.load(saved, device="cpu", cache=tmp_path / "cache")(x), expected)
    monkeypatch.delattr(pjrt.Pjrt, "_compile")
    assert_same(fxhlo.load(str(saved), device="cpu", cache=tmp_path / "cache")(x), expected)
    with pytest.raises(fxhlo.Error, match="no PJRT device 'abacus'"):
        fxhlo.load(saved, device="abacus")(x)


def test_mistaken_arguments_write_nothing(linear, tmp_path):
    x = torch.ones(2, 4)
    mistakes = [
        ({"format": "onnx"}, ValueError, "format must be"),
        ({"expected": x}, ValueError, "need the arguments"),
        ({"target_version": "latest"}, ValueError, "a StableHLO version from"),
        ({"args": (x.t(),)}, fxhlo.InputError, "expected float32"),
        ({"args": (x,), "expected": (x, x)}, fxhlo.InputError, "gives 1 outputs, but 2"),
        ({"args": (x,), "expected": "three"}, fxhlo.InputError, "output: expected a tensor"),
    ]
    for settings, kind, cause in mistakes:
        with pytest.raises(kind, match=cause):
            linear.save(tmp_path / "saved", **settings)
    assert list(tmp_path.iterdir()) == []
