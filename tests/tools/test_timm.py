"""`timm:NAME`"""

import pytest

pytest.importorskip("timm")


def test_an_architecture_has_random_weights_and_says_so(fxhlo_command):
    result = fxhlo_command("check", "timm:test_resnet", "--dynamic", "batch", "--at", "batch=3")
    assert result.status == 0 and "[3, 1000]" in result.out
    assert "random weights" in result.err and "timm:test_resnet.r160_in1k" in result.err


def test_bad_names_get_one_line(fxhlo_command):
    fxhlo_command("dump", "timm:resnet81").assert_one_line(2, "no such model", "resnet18")
    fxhlo_command("dump", "timm:resnet18.absent").assert_one_line(2, "cannot load it")
    fxhlo_command("dump", "timm:./absent").assert_one_line(2, "no such folder")


@pytest.mark.slow
def test_pretrained(fxhlo_command):
    result = fxhlo_command("check", "timm:resnet18.a1_in1k")
    assert (result.status, result.err) == (0, "")
