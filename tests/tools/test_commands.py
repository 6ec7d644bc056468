"""What `dump` and `check` say about a model."""

import re

import pytest


def test_locations_name_the_users_line(fxhlo_command, source):
    assert "net.py" not in fxhlo_command("dump", source()).out
    assert 'net.py":10' in fxhlo_command("dump", source(), "--locations").out


@pytest.mark.parametrize("dynamic", [[], ["--dynamic", "batch"]], ids=["static", "dynamic"])
def test_other_dialects(fxhlo_command, source, dynamic):
    pytest.importorskip("torch_mlir")
    torch_dialect = fxhlo_command("dump", source(), "--dialect", "torch", *dynamic).out
    assert "torch.aten.linear" in torch_dialect and "stablehlo" not in torch_dialect
    _, linalg, note = fxhlo_command("dump", source(), "--dialect", "linalg", *dynamic)
    assert "math.tanh" in linalg and "linalg." in linalg
    left = set(re.findall(r"stablehlo\.\w+", linalg))
    assert left == set(re.findall(r"stablehlo\.\w+", note)) and (dynamic or not left)
    assert ("[?,5,4]" in torch_dialect) == ("tensor<?x5x4xf32>" in linalg) == bool(dynamic)


def test_check_fails_when_the_numbers_differ(fxhlo_command, source):
    model = source("""
        class Net(torch.nn.Module):
            def forward(self, x, scale):
                return x + 1 if torch.compiler.is_exporting() else x + 2
    """)
    result = fxhlo_command("check", model)
    assert (result.status, result.err) == (1, "")
    assert result.out


@pytest.mark.parametrize("command", ["dump", "check"])
def test_an_unsupported_op_fails_with_its_line(fxhlo_command, source, command):
    model = source(f"""
        @torch.library.custom_op("command_test::opaque_{command}", mutates_args=())
        def opaque(x: torch.Tensor) -> torch.Tensor:
            return torch.from_numpy(x.numpy().copy())

        opaque.register_fake(lambda x: torch.empty_like(x))

        class Net(torch.nn.Module):
            def forward(self, x, scale):
                return opaque(x)
    """)
    result = fxhlo_command(command, model)
    assert (result.status, result.out) == (1, "")
    assert "command_test.opaque" in result.err and "net.py" in result.err and "Traceback" not in result.err


def test_device_picks_the_backend(fxhlo_command, source):
    assert fxhlo_command("check", source(), "--device", "cpu").status == 0
    result = fxhlo_command("check", source(), "--device", "abacus")
    assert result.status != 0 and "abacus" in result.err and "Traceback" not in result.err
