"""`--bound`, for a model and for a saved program."""

import pytest

import fxhlo

DYNAMIC = "--dynamic", "x:0=batch,scale:0=batch,x:1=length"


def test_dump_and_check(fxhlo_command, source):
    dumped = fxhlo_command("dump", source(), *DYNAMIC, "--bound", "batch=4,length=8")
    assert "tensor<4x8x4xf32>" in dumped.out and "?" not in dumped.out
    checked = fxhlo_command("check", source(), *DYNAMIC, "--bound", "batch=4,length=5/8", "--at", "batch=3,length=7")
    assert checked.status == 0, checked.err


def test_a_saved_program_is_bounded_with_its_sample(fxhlo_command, source):
    assert fxhlo_command("export", source(), *DYNAMIC, "--sample", "-o", "dynamic").status == 0
    assert fxhlo_command("export", "dynamic", "--bound", "batch=2,length=6/9", "-o", "bounded").status == 0
    assert [each.signature.bounds["length"] for each in fxhlo.load("bounded").variants] == [6, 9]
    assert fxhlo_command("run", "bounded", "--backend", "cpu").out.startswith("ok")


@pytest.mark.parametrize(
    ("bounds", "message"),
    [(["batch=4"], "no bound is known for length"), ([], "batch, length"), (["batch=four"], "expected NAME=BOUND")],
)
def test_bad_bounds(fxhlo_command, source, bounds, message):
    result = fxhlo_command("dump", source(), *DYNAMIC, "--bound", *bounds)
    assert result.status != 0 and message in result.err and "Traceback" not in result.err
