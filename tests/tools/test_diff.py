"""`fxhlo diff`, and the flags that choose a part of a model or the form of its module."""

import pytest

CHANGED = """
class Changed(Net):
    def forward(self, x, scale):
        return super().forward(x, scale).sin()  # the new op

def changed():
    return Changed(), build()[1]
"""


def test_a_change_is_shown_with_its_line(fxhlo_command, source):
    assert fxhlo_command("diff", source(CHANGED), "net.py:build") == (0, "", "")
    status, out, _ = fxhlo_command("diff", "net.py:build", "net.py:changed")
    *_, heading, line, summary = out.splitlines()
    assert (status, summary, len(out.splitlines())) == (1, "0 removed, 1 added", 5)
    assert "net.py:17: aten.sin.default" in heading and "the new op" in heading and "= stablehlo.sine" in line


def test_models_folders_and_files_compare_with_each_other(fxhlo_command, source):
    flags = ["--dynamic", "batch"]
    fxhlo_command("export", source(CHANGED), *flags, "-o", "saved")
    fxhlo_command("dump", "net.py:changed", *flags, "--locations", "-o", "changed.mlir")
    for name in ("saved", "saved/module.mlir", "saved/module.mlirbc"):
        assert fxhlo_command("diff", name, "net.py:build", *flags).status == 0
    result = fxhlo_command("diff", "changed.mlir", "saved")
    assert result.status == 1 and "net.py:17" in result.out and "0 added" in result.out
    fxhlo_command("diff", "saved", "changed.mlir", *flags).assert_one_line(2, "--dynamic")


@pytest.mark.parametrize("text, words", [(None, "No such file"), ("hello", "not a StableHLO"), ("", "no function")])
def test_a_file_that_holds_no_module_is_a_wrong_call(fxhlo_command, tmp_path, text, words):
    if text is not None:
        (tmp_path / "a.mlir").write_text(text)
    fxhlo_command("diff", "a.mlir", "a.mlir").assert_one_line(2, "a.mlir", words)


def test_one_layer(fxhlo_command, source):
    dump = fxhlo_command("dump", source(), "--module", "linear").out
    assert "dot_general" in dump and "tanh" not in dump
    result = fxhlo_command("check", source(), "--module", "linear", "--dynamic", "batch", "--at", "batch=7")
    assert result.status == 0 and "float32[7, 5, 3]" in result.out
    fxhlo_command("dump", source(), "--module", "linaer").assert_one_line(2, "--module", "linear")


def test_a_wrong_file_of_ops_is_refused_before_the_model_loads(fxhlo_command, source, tmp_path):
    fxhlo_command("dump", source("1 / 0"), "--ops", "ours.txt").assert_one_line(2, "--ops", "ours.txt")
    (tmp_path / "ours.txt").write_text("add exp")
    fxhlo_command("dump", source("1 / 0"), "--ops", "ours.txt").assert_one_line(2, "--ops", "exponential")


def test_each_module_of_a_list_of_bounds_is_compared(fxhlo_command, source):
    flags = ["--dynamic", "batch", "--bound", "batch=4/8"]
    result = fxhlo_command("diff", source(CHANGED), "net.py:changed", *flags)
    assert result.status == 1 and "tensor<4x5x3xf32>" in result.out and "tensor<8x5x3xf32>" in result.out
    assert "tensor<8x5x4xf32>" in fxhlo_command("dump", "net.py:build", "--module", "linear", *flags).out
