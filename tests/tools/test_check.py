"""The flags of `check`."""

import json
import runpy
import tempfile

import pytest

BACKEND = """
    import fxhlo

    def bad_tanh(module, arrays):
        return fxhlo.backends.run(text_of(module).replace("stablehlo.tanh", "stablehlo.sine"), arrays)

    def text_of(module):
        from jax.extend.mlir.dialects import stablehlo
        from jax.interpreters import mlir

        return str(stablehlo.deserialize_portable_artifact(mlir.make_ir_context(), module))
"""


def test_a_fault_in_the_users_back_end_is_reported_in_every_form(fxhlo_command, source, tmp_path, monkeypatch):
    flags = ["--backend", "net.py:bad_tanh", "--json", "--html", "page.html", "--reproducer", "bug"]
    result = fxhlo_command("check", source(BACKEND), *flags)
    culprit = json.loads(result.out)["first_divergence"]
    assert (result.status, culprit["op"], culprit["source"]) == (1, "aten.tanh.default", f"{tmp_path / 'net.py'}:10")
    assert "aten.tanh.default on bad_tanh" in (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "stablehlo.tanh" in (tmp_path / "bug" / "op.mlir").read_text()
    assert "python bug/reproduce.py net.py:bad_tanh" in result.err
    # On XLA the op is right, so a reproducer that fell back to XLA would deny the fault.
    for given, error, words in [([], SystemExit, "file.py:function"), (flags[1:2], AssertionError, "Mismatched")]:
        monkeypatch.setattr("sys.argv", ["reproduce.py", *given])
        with pytest.raises(error, match=words):
            runpy.run_path("bug/reproduce.py")


def test_the_reproducer_goes_to_a_temporary_folder_by_default(fxhlo_command, source, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    result = fxhlo_command("check", source(BACKEND), "--backend", "net.py:bad_tanh")
    (script,) = tmp_path.glob("fxhlo-reproducer-*/reproduce.py")
    assert "First node at fault" in result.out and str(script) in result.err


def test_a_healthy_model_gets_a_page_with_its_nodes(fxhlo_command, source, tmp_path):
    result = fxhlo_command("check", source(), "--backend", "interpreter", "--html", "page.html", "--reproducer", "bug")
    assert result.status == 0 and not (tmp_path / "bug").exists()
    assert "stablehlo.tanh" in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_checks_add_a_status(fxhlo_command, source):
    assert 'fxhlo.role = "status"' in fxhlo_command("dump", source(), "--checks").out


def test_wrong_flags_are_refused_before_the_work(fxhlo_command, source):
    model = source()
    fxhlo_command("check", model, "--html", "missing/page.html").assert_one_line(2, "no folder missing")
    fxhlo_command("check", model, "--reproducer", "net.py").assert_one_line(2, "not a folder")
    fxhlo_command("check", model, "--backend", "other.py:run").assert_one_line(2, "no file other.py")
    fxhlo_command("check", model, "--backend", "net.py:torch").assert_one_line(2, "must be a function")
    fxhlo_command("check", model, "--backend", "iree", "--device", "cpu").assert_one_line(2, "not both")
