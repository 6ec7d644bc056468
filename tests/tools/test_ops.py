"""`fxhlo ops`"""

import json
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


def test_lists_the_stablehlo_of_a_model(fxhlo_command, source):
    listed = {row["op"]: row for row in json.loads(fxhlo_command("ops", source(), "--stablehlo", "--json").out)}
    product, tanh = listed["stablehlo.dot_general"], listed["stablehlo.tanh"]
    assert (tanh["count"], tanh["dtypes"], tanh["types"]) == (1, ["f32"], ["(tensor<2x5x3xf32>) -> tensor<2x5x3xf32>"])
    assert "rhs_contracting_dimensions = [1]" in product["attributes"][0]
    (origin,) = product["sources"]
    assert origin["op"] == "aten.linear.default" and origin["source"].endswith("net.py:10")
    assert "aten.tanh.default at" in fxhlo_command("ops", source(), "--stablehlo").out


SEVERAL = """
def one(function):
    return lambda: (function, (torch.ones(2),))

a, b, c, d = map(one, [lambda x: x.exp(), lambda x: x.exp() + x, lambda x: x.exp().log().sin(), lambda x: x + x])
"""


def test_orders_ops_by_the_models_that_they_unlock(fxhlo_command, source):
    source(SEVERAL)
    rows = json.loads(fxhlo_command("ops", *(f"net.py:{name}" for name in "abcd"), "--stablehlo", "--json").out)
    assert [(row["op"].removeprefix("stablehlo."), row["unlocks"]) for row in rows] == [
        ("exponential", ["net.py:a"]),
        ("add", ["net.py:b", "net.py:d"]),
        ("log", []),
        ("sine", ["net.py:c"]),
    ]


def test_only_what_no_rewrite_avoids_is_missing(fxhlo_command, source, tmp_path):
    source(SEVERAL + "e = one(lambda x: x.rsqrt())")
    (tmp_path / "ours.txt").write_text("add sqrt divide constant broadcast_in_dim")
    call = ["ops", *(f"net.py:{name}" for name in "abde"), "--stablehlo", "--ops", "ours.txt"]
    (missing,) = (row for row in json.loads(fxhlo_command(*call, "--json").out) if row["missing"])
    assert (missing["op"], missing["unlocks"]) == ("stablehlo.exponential", ["net.py:a", "net.py:b"])
    assert missing["sources"][0]["op"] == "aten.exp.default"
    assert "2 of 4 models need no missing op: net.py:d, net.py:e" in fxhlo_command(*call).out
    fxhlo_command("dump", "net.py:e", "-o", "e.mlir")
    assert json.loads(fxhlo_command("ops", "e.mlir", "--stablehlo", "--ops", "ours.txt", "--json").out)[0]["missing"]


def test_a_model_that_is_refused_does_not_hide_the_others(fxhlo_command, source):
    result = fxhlo_command("ops", source(CUSTOM + SEVERAL), "net.py:a", "--stablehlo")
    assert result.status == 1 and "stablehlo.exponential" in result.out and "mystery" in result.err
