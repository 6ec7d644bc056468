"""A folder with several modules over one set of weights."""

import json

import pytest
import torch

import fxhlo
from fxhlo import archive, backends
from fxhlo.runtime import Runtime
from fxhlo.runtime.store import Store


@pytest.fixture
def model():
    return torch.nn.BatchNorm1d(3)


def modules_for(model, *batches):
    return [fxhlo.export(model, (torch.ones(batch, 3),))._runtime.snapshot() for batch in batches]


def test_a_programs_modules_come_back_in_order_over_one_set_of_weights(model, tmp_path):
    archive.save(tmp_path, modules_for(model, 4, 2), None, "fxhlo", None)
    manifest = json.loads((tmp_path / "manifest.json").read_bytes())
    assert [each["folder"] for each in manifest["modules"]] == ["modules/main-0", "modules/main-1"]
    assert [path.name for path in tmp_path.rglob("*.safetensors")] == ["weights.safetensors"]

    saved, backend = archive.read(tmp_path), backends.Pjrt("cpu")
    assert not saved.is_bundle
    store = Store.for_modules(saved.modules, backend)
    for lowered, batch in zip(saved.modules, (4, 2), strict=True):
        x = torch.randn(batch, 3)
        torch.testing.assert_close(Runtime(lowered, backend, store).call((x,), {}), model(x))
    torch.testing.assert_close(store.current("running_mean"), model.running_mean)


def test_the_torch_xla_format_holds_one_module(model, tmp_path):
    with pytest.raises(ValueError, match="holds one module, and this program has 2"):
        archive.save(tmp_path, modules_for(model, 4, 2), None, "torch-xla", None)
