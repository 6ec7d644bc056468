"""A saved sample gets `check`'s verdict without the model."""

import pytest
import torch
import torch.nn.functional as F

import fxhlo
from fxhlo import backends
from fxhlo.archive import folder
from fxhlo.checking import sample_verdict
from fxhlo.runtime import Runtime
from mutation.mutants import DroppedUpdate, Mutant
from young_compilers import limited

X = torch.linspace(-1, 1, 36).view(6, 6)
WRONG_TANH = Mutant("planted", "tanh's scale")


def failures(path, backend):
    saved = folder.read(path)
    (lowered,), sample = saved.modules, saved.sample
    _, rows = sample_verdict.judge(Runtime(lowered, backends.find(backend)), sample)
    assert rows
    return [row.label for row in rows if not row.ok]


MODELS = {
    "float32": (torch.tanh, X),
    "bfloat16": (lambda x: x.tanh() @ x, X.bfloat16()),
    "mask": (lambda x: x.tanh() > -2, X),
    "random": (lambda x: F.dropout(x.tanh()), X),
    "signs": (lambda x: torch.linalg.svd(x.tanh() + torch.arange(6.0).diag()).U, X),
    "constant row": (lambda x: F.layer_norm(x.tanh()[:1, :1].expand(1, 768), [768]), X),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_right_back_end_passes_and_a_wrong_one_fails(name, tmp_path):
    model, x = MODELS[name]
    fxhlo.export(model, (x,)).save(tmp_path, (x,), expected=None if name == "random" else model(x))
    assert failures(tmp_path, "cpu") == failures(tmp_path, limited(backends.run, results=2)) == []
    assert failures(tmp_path, WRONG_TANH)


@pytest.mark.parametrize("has_evidence", [True, False])
def test_state_is_judged_and_half_precision_is_not_waved_through(has_evidence, tmp_path):
    model, x = torch.nn.Sequential(torch.nn.BatchNorm1d(6), torch.nn.Tanh()).bfloat16(), X.bfloat16()
    program = fxhlo.export(model, (x,))
    if not has_evidence:  # as in format 1
        program.save(tmp_path)
        program = fxhlo.load(tmp_path)
    program.save(tmp_path, (x,))
    assert (folder.read(tmp_path).sample.evidence is not None) == has_evidence
    assert failures(tmp_path, "cpu") == failures(tmp_path, "interpreter") == []
    assert failures(tmp_path, DroppedUpdate("0.running_var")) == ["0.running_var (state)"]
    assert "output" in failures(tmp_path, Mutant("planted", "tanh"))


def test_a_wrong_lowering_is_not_its_own_truth(tmp_path):
    fxhlo.export(torch.sin, (X,), decompositions={torch.ops.aten.sin: torch.tanh}).save(tmp_path, (X,))
    assert failures(tmp_path, "cpu") == ["output"]
