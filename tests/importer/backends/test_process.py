"""Signals, forks and memory."""

import multiprocessing
import signal
import subprocess
import sys

import pytest
import torch

import fxhlo
from fxhlo.adapters import xla
from fxhlo.lowering import constants
from fxhlo.transforms import large_constants
from support import assert_same


def test_an_interrupt_in_the_middle_of_a_call_loses_no_state(monkeypatch):
    x = torch.randn(4, 2)
    program, run = fxhlo.export(torch.nn.BatchNorm1d(2), (x,)), xla.Executable.__call__
    program(x)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)

    def interrupted(*args):
        results = run(*args)  # which has consumed the old state
        signal.raise_signal(signal.SIGINT)
        return results

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(xla.Executable, "__call__", interrupted)
        program(x)
    assert signal.signal(signal.SIGINT, handler) is signal.default_int_handler
    program(x)
    assert program.weights["num_batches_tracked"] == 3


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_imports_and_is_refused_a_call():
    x = torch.ones(2)
    program = fxhlo.export(torch.sin, (x,))
    program(x)

    def child():
        fresh = fxhlo.export(torch.cos, (x,), composites=[torch.ops.aten.cos])
        for call in (program, fresh, lambda x: fxhlo.backends.run(fresh.bytecode(), [x.numpy()])):
            with pytest.raises(fxhlo.Error, match="forked"):
                call(x)

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(60)
    process.kill()
    assert process.exitcode == 0


def test_constants_that_are_kept_apart_make_no_difference(monkeypatch, tmp_path):
    model, ids = torch.nn.Sequential(torch.nn.Embedding(9, 64), torch.nn.Linear(64, 9)), torch.tensor([1, 8])

    def imported():
        return fxhlo.export(model, (ids,), dynamic_shapes=({0: "n"},), weights="constants")

    usual = imported()
    monkeypatch.setattr(constants, "LARGE_BYTES", 1024)
    apart = imported()
    apart.save(tmp_path)
    for program in (apart, fxhlo.load(tmp_path)):
        assert len(large_constants.named_in(program._runtime.lowered.template)) == 2
        assert (program.bytecode(), program.op_counts()) == (usual.bytecode(), usual.op_counts())
        weights, function = program.to_jax()
        results = program(ids), program.specialize(n=2)(ids), torch.tensor(function(weights, ids.numpy()).tolist())
        assert_same(results, (model(ids).detach(),) * 3)
    assert fxhlo.check(model, (ids,), weights="constants", backend="interpreter").ok


LARGE_CONSTANT = """
import resource, torch, fxhlo
model, x = torch.nn.Linear(23452, 23452, bias=False), torch.ones(1, 23452)
torch.testing.assert_close(fxhlo.export(model, (x,), weights="constants")(x), model(x), rtol=1e-3, atol=1e-3)
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / model.weight.nbytes)
"""


@pytest.mark.slow
def test_a_large_constant_takes_less_than_three_times_its_size():
    done = subprocess.run([sys.executable, "-c", LARGE_CONSTANT], capture_output=True, text=True, check=True)
    assert float(done.stdout) < 3
