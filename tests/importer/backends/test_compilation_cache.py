import contextlib

import jax
import pytest
import torch

import fxhlo
from fxhlo.backends import pjrt
from support import assert_same


def test_a_second_import_compiles_only_what_is_new_or_damaged(tmp_path, monkeypatch):
    compiled, compile_module = [], pjrt.Pjrt._compile
    monkeypatch.setattr(pjrt.Pjrt, "_compile", lambda *args: compiled.append(1) or compile_module(*args))

    def compilations(scale, size):
        compiled.clear()
        x = torch.randn(size)
        program = fxhlo.export(
            lambda x: x * scale, (torch.ones(2),), dynamic_shapes=({0: "n"},), cache=tmp_path / "new"
        )
        assert_same(program(x), x * scale)
        return len(compiled)

    assert [compilations(2, 3), compilations(2, 3), compilations(2, 4), compilations(5, 3)] == [1, 0, 1, 1]
    for entry in (tmp_path / "new").iterdir():
        entry.write_bytes(entry.read_bytes()[:-9])
    assert [compilations(2, 3), compilations(2, 3)] == [1, 0]


def test_a_folder_that_cannot_be_written_is_a_warning(tmp_path):
    (tmp_path / "file").touch()
    x = torch.randn(3)
    with pytest.warns(RuntimeWarning, match="cannot keep the executable"):
        assert_same(fxhlo.export(torch.sin, (x,), cache=tmp_path / "file")(x), x.sin())


def test_the_key_holds_jaxs_settings_and_not_the_source_lines(tmp_path):
    def entries_after(function):
        fxhlo.export(function, (torch.ones(2),), cache=tmp_path)(torch.ones(2))
        return len(list(tmp_path.iterdir()))

    assert entries_after(lambda x: x.sin()) == 1
    assert entries_after(lambda x: x.sin()) == 1
    with jax_setting("jax_disable_most_optimizations", True):
        assert entries_after(lambda x: x.sin()) == 2


@contextlib.contextmanager
def jax_setting(name, value):
    before = jax.config.values[name]
    jax.config.update(name, value)
    try:
        yield
    finally:
        jax.config.update(name, before)
