"""`fxhlo ops`"""

import re

CUSTOM = """
@torch.library.custom_op("ops_test::mystery", mutates_args=())
def mystery(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy() + 1)

mystery.register_fake(torch.empty_like)

class Odd(torch.nn.Module):
    def forward(self, x):
        with torch.no_grad():
            return mystery(x.sin().sin()).relu_()

def build():
    return Odd(), (torch.randn(3),)
"""


def rows(text):
    return {name: rest for name, *rest in (re.split(r"  +", line) for line in text.splitlines()[1:])}


def test_lists_every_op_and_how(fxhlo_command):
    result = fxhlo_command("ops")
    listed = rows(result.out)
    assert result.status == 0
    assert listed["aten.add.Tensor"] == ["rule"]
    assert listed["aten.add_.Tensor"] == listed["aten.add.out"] == ["rule of aten.add.Tensor"]
    assert listed["aten._foreach_abs.default"] == ["decomposition"]
    assert listed["aten.deg2rad.default"] == ["torch's decomposition"]
    assert "aten.hspmm.default" not in listed


def test_lists_a_model(fxhlo_command, source):
    result = fxhlo_command("ops", source())
    assert result.status == 0
    assert rows(result.out).keys() == {"aten.linear.default", "aten.tanh.default", "aten.mul.Tensor"}


def test_marks_what_is_refused_and_says_where(fxhlo_command, source):
    result = fxhlo_command("ops", source(CUSTOM))
    listed = rows(result.out)
    assert result.status == 1
    assert listed["ops_test.mystery.default"] == ["1", "UNSUPPORTED"]
    assert listed["aten.sin.default"] == ["2", "rule"]
    assert "net.py" in result.err


def test_flags_need_a_model(fxhlo_command):
    fxhlo_command("ops", "--dynamic", "batch").assert_one_line(2, "name one")
