"""The op set holds for every module that can be dumped, and for every one that a back end is handed."""

import pytest
import torch
from torch.nn import functional as F

import fxhlo
from fxhlo.transforms import serializing
from raw_modules import YOUNG, used
from support import assert_same


def model(x):
    return F.pad(x[1:].flip(0).sigmoid(), (1, 0)) * x.shape[0]


def export(ops, **options):
    return fxhlo.export(
        model, (torch.randn(4, 2),), dynamic_shapes=({0: torch.export.Dim("n", min=3)},), ops=ops, **options
    )


def test_dynamic_ops_are_refused_only_when_the_module_is_wanted(tmp_path):
    program, x = export(YOUNG), torch.randn(5, 2)
    assert "ops:" in repr(program)
    for dump in (program.text, program.bytecode, program.op_counts, lambda: program.save(tmp_path / "saved")):
        with pytest.raises(fxhlo.UnsupportedError, match=r"(?s)stablehlo\.get_dimension_size.*program\.bounded"):
            dump()
    assert not (tmp_path / "saved").exists()
    for static in (program.specialize(n=5), program.bounded(n=8), *program.bounded(n=[6, 9]).variants):
        assert used(static) <= set(YOUNG)
        assert_same(static(x), model(x))


def test_a_back_end_gets_no_other_op():
    seen = set()

    def backend(module, arrays):
        seen.update(used(serializing.from_portable(module)))
        return fxhlo.backends.run(module, arrays, "interpreter")

    x = torch.randn(6, 2)
    assert_same(export(YOUNG, backend=backend)(x), model(x))
    assert seen and seen <= set(YOUNG)


def test_a_set_with_dynamic_ops_holds_after_loading(tmp_path):
    ops = [*YOUNG, "get_dimension_size", "dynamic_broadcast_in_dim", "pad", "reverse"]
    (program := export(ops)).save(tmp_path)
    loaded, x = fxhlo.load(tmp_path), torch.randn(3, 2)
    for each in (program, loaded.bounded(n=4)):
        assert used(each) <= set(ops)
        assert_same(each(x), model(x))
