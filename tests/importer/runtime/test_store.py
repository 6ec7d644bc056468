"""Weights and state are a store, which several modules can share and any back end can hold."""

import copy

import pytest
import torch
from torch import nn

import fxhlo
from fxhlo import backends
from fxhlo.runtime import Runtime
from fxhlo.runtime.store import Store
from support import assert_same


class Memory(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.register_buffer("total", torch.zeros(2))

    def forward(self, x):
        return self.total.add_(super().forward(x)) * 2

    def read(self, x):
        return self.total * x


def test_one_module_reads_what_another_wrote():
    model, x = Memory(), torch.randn(2)
    writer, reader = (fxhlo.export(method, (x,))._runtime.lowered for method in (model, model.read))
    backend = backends.find("cpu")
    store = Store(writer.weights, [writer.signature, reader.signature], backend)
    write, read = (fxhlo.Program(Runtime(lowered, backend, store)) for lowered in (writer, reader))
    eager = copy.deepcopy(model)
    for _ in range(2):
        assert_same((write(x), read(x)), (eager(x), eager.read(x)))
    read.reset()
    assert_same(write(x), copy.deepcopy(model)(x))


def own_compiler(module, arrays):
    return backends.run(module, arrays, "interpreter")


@pytest.mark.parametrize("backend", ["cpu", "interpreter", "iree", own_compiler])
def test_any_back_end_runs_a_program_with_state(backend, tmp_path):
    if backend == "iree":
        pytest.importorskip("iree.compiler")
    model, x = Memory(), torch.randn(2)
    program, eager = fxhlo.export(model, (x,), backend=backend), copy.deepcopy(model)
    for _ in range(2):
        assert_same(program(x), eager(x))
    program.save(tmp_path)
    loaded = fxhlo.load(tmp_path, backend=backend)
    for _ in range(2):
        assert_same(loaded(x), eager(x))
    assert_same(dict(loaded.weights), dict(eager.state_dict()))


def test_a_function_gets_the_dumped_module_and_only_good_data():
    seen = []

    def backend(module, arrays):
        seen.append(module)
        return backends.run(module, arrays)

    program = fxhlo.export(nn.Embedding(3, 2), (torch.tensor([1]),), backend=backend)
    with pytest.raises(fxhlo.InputError, match="out of range"):
        program(torch.tensor([3]))
    program(torch.tensor([2]))
    assert seen == [program.bytecode()]
