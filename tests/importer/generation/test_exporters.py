"""The format "stablehlo" of `transformers.exporters`."""

import copy

import pytest
import torch
from torch.testing import assert_close

import fxhlo
from language_models import tiny

exporters = pytest.importorskip("transformers.exporters")


def test_the_components_for_generation_run_and_load(tmp_path):
    from fxhlo.exporters import StableHLOConfig

    model, ids, config = tiny("llama"), torch.tensor([[5, 6, 7]]), StableHLOConfig()
    exported = exporters.AutoHfExporter.from_config(config).export_for_generation(model, {"input_ids": ids}, config)
    assert all(isinstance(each.program, fxhlo.Program) for each in exported.components.values())
    exported.save_pretrained(tmp_path)
    loaded = exporters.ExportedModel.from_pretrained(tmp_path, device="cpu")
    for name, (part, inputs) in exporters.utils.decompose_for_generation(model, {"input_ids": ids}).items():
        with torch.no_grad():
            expected = part(**copy.deepcopy(inputs))
        for each in (exported, loaded):
            runner = each.runners[name]
            outputs = runner(**{key: copy.deepcopy(x) for key, x in inputs.items() if key in runner.metadata.kwargs})
            assert_close(outputs.logits, expected.logits, atol=1e-4, rtol=1e-4)
            assert_close(outputs.cache.layers[0].keys, expected.cache.layers[0].keys, atol=1e-4, rtol=1e-4)
