import copy
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import fxhlo
from fxhlo.backends import pjrt
from fxhlo.transforms import modules
from support import assert_same, cloned
from training_support import Loss, eager_gradients, eager_step

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def fresh_dynamo():
    yield
    torch.compiler.reset()


@pytest.fixture
def compiled(tmp_path):
    """`torch.compile`, with a list of the graphs that have reached the back end, by kind."""

    def compile_with_dump(model, options=None, **settings):
        return torch.compile(model, backend="fxhlo", options={"dump": tmp_path, **(options or {})}, **settings)

    compile_with_dump.kinds = lambda: [path.stem.partition("_")[2] for path in sorted(tmp_path.glob("*.mlir"))]
    return compile_with_dump


NO_IMPORT = """
import sys, torch
assert "fxhlo" not in sys.modules
x = torch.randn(3, dtype=torch.float64)
torch.testing.assert_close(torch.compile(lambda x: x.sin() + 1, backend="fxhlo")(x), x.sin() + 1)
assert "fxhlo" in sys.modules
"""


def test_the_entry_point_needs_no_import():
    result = subprocess.run([sys.executable, "-c", NO_IMPORT], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv2d(2, 3, 3, bias=False), nn.BatchNorm2d(3), nn.Linear(3, 4)

    def forward(self, x, labels):
        return functional.cross_entropy(self.head(self.norm(self.conv(x)).relu().mean((2, 3))), labels)


def batch(size=4, side=5):
    return torch.randn(size, 2, side, side), torch.randint(0, 4, (size,))


def test_training_with_buffers_then_inference(compiled, tmp_path):
    model = Net()
    reference, ours = copy.deepcopy(model), compiled(model)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1, momentum=0.9) for each in (model, reference)]
    for args in (batch(), batch(), batch()):
        assert_same(eager_step(ours, optimizers[0], *args), eager_step(reference, optimizers[1], *args))
    assert_same(model.state_dict(), reference.state_dict())
    with torch.no_grad():
        assert_same(ours.eval()(*args), reference.eval()(*args))
    assert compiled.kinds() == ["forward", "backward", "inference"]
    for path in tmp_path.iterdir():
        assert modules.op_counts(modules.parse(path.read_text()))["stablehlo.convolution"]
        assert "test_torch_compile.py" in path.read_text()


def test_graph_breaks(compiled):
    def branching(x):
        y = x.sin()
        return y.exp().sum() if y.sum() > 0 else y.square().sum()

    ours = compiled(branching)
    for x in (torch.rand(3), -torch.rand(3)):
        results = [function(x.requires_grad_()) for function in (ours, branching)]
        assert_same(*[(y, torch.autograd.grad(y, x)) for y in results])
    assert sorted(compiled.kinds()) == ["backward"] * 3 + ["forward"] * 3


def test_dynamic_sizes_need_one_graph_for_each_pass(compiled, tmp_path):
    model = Net()
    reference, ours = copy.deepcopy(model), compiled(model, dynamic=True)
    for args in (batch(6, 7), batch(5, 8)):
        loss, gradients = eager_gradients(ours, args)
        expected = eager_gradients(reference, args)
        assert_same((loss, list(gradients.values())), (expected[0], list(expected[1].values())))
    assert compiled.kinds() == ["forward", "backward"]
    assert all("tensor<?x2x?x?xf32>" in path.read_text() for path in tmp_path.iterdir())


def test_numbers_that_change_between_calls(compiled):
    def scaled(x, count, factor):
        return x.repeat(count) * factor + count, x.shape[0] * count

    ours = compiled(scaled)
    for size, count, factor in [(3, 2, 0.5), (4, 3, 1.5), (5, 4, 0.1), (0, 1, 2.0)]:
        x = torch.randn(size)
        assert_same(ours(x, count, factor), scaled(x, count, factor))


def test_writes_to_inputs_and_views_of_them(compiled):
    def writing(x, y):
        x[0].mul_(2)
        y.add_(x)
        return x.t(), y.sum(), x

    ours, args = compiled(writing), (torch.randn(3, 2), torch.randn(2, 3).t())
    expected = cloned(args)
    results = ours(*args)
    assert_same((results, args), (writing(*expected), expected))
    assert results[0].data_ptr() == args[0].data_ptr()
    assert results[2] is args[0]


def test_writes_to_inputs_that_overlap(compiled):
    def writing(x, y):
        return x.mul_(2).sum() + y.sum()

    ours, theirs = torch.arange(6.0), torch.arange(6.0)
    assert_same((compiled(writing)(ours[1:], ours[:4]), ours), (writing(theirs[1:], theirs[:4]), theirs))


@pytest.mark.parametrize("dynamic", [False, True])
def test_results_lie_in_memory_and_share_it_as_in_eager(compiled, dynamic):
    def layouts(x):
        y = x * 2
        return (x + 1).t(), y, y[1:, 1], x.sum(0).expand(2, -1), x.clone(), x.clone(), y.conj(), y.imag

    x = torch.randn(3, 4, dtype=torch.complex64)
    before, actual, expected = x.clone(), compiled(layouts, dynamic=dynamic)(x), layouts(x)
    assert [each.stride() for each in actual] == [each.stride() for each in expected]
    for results in (actual, expected):
        results[1].add_(1j)
        results[4].zero_()
    assert_same((actual, x), (expected, before))


def test_sizes_that_depend_on_data(compiled):
    def positive(x):
        y = x[x[:, 0] > 0].sin()
        return y.t(), y.sum()

    ours = compiled(positive, fullgraph=True)
    for x in torch.randn(2, 8, 3, requires_grad=True):
        results = [function(x) for function in (ours, positive)]
        assert_same(*[(y, y.stride(), torch.autograd.grad(total, x)) for y, total in results])


def test_checkpointing_repeats_neither_attention_nor_dropout(compiled):
    def block(x, y):
        return functional.scaled_dot_product_attention(x, x, x).sin().sum(), functional.dropout(y, 0.5).square()

    x, y = torch.randn(1, 2, 3, 4, requires_grad=True), torch.ones(100, requires_grad=True)
    attended, dropped = compiled(lambda x, y: checkpoint(block, x, y, use_reentrant=False), fullgraph=True)(x, y)
    expected = torch.autograd.grad(block(x, y)[0], x)[0], 2 * dropped.detach()
    assert_same(torch.autograd.grad(attended + dropped.sum(), (x, y)), expected)


def test_an_optimiser_s_step(compiled):
    model, x = Loss(lambda x, w: (x * w).square().sum(), w=torch.randn(3)), torch.randn(3)
    reference = copy.deepcopy(model)
    ours, theirs = (torch.optim.AdamW(each.parameters(), lr=0.1) for each in (model, reference))
    ours.step = compiled(ours.step)
    for _ in range(3):
        assert_same(eager_step(model, ours, x), eager_step(reference, theirs, x))
    assert compiled.kinds() == ["inference"]


def test_random_numbers_follow_torch_s_seed(compiled):
    ours, x = compiled(lambda x: functional.dropout(x, 0.5)), torch.ones(1000, requires_grad=True)
    torch.manual_seed(3)
    first, second = ours(x), ours(x)
    torch.manual_seed(3)
    assert torch.equal(ours(x), first)
    assert not torch.equal(first, second)
    assert 0.9 < first.mean() < 1.1
    assert_same(torch.autograd.grad(first.sum(), x)[0], first.detach())


@torch.library.custom_op("fxhlo_tests::opaque_to_compile", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy() + 1)


opaque.register_fake(torch.empty_like)


def test_an_unsupported_op_raises(compiled):
    with pytest.raises(Exception, match=r"(?s)UnsupportedError.*opaque_to_compile"):
        compiled(lambda x: opaque(x * 2))(torch.ones(2))


def test_an_unsupported_op_in_the_backward_pass_raises(compiled):
    def fails(gradient, output):
        raise NotImplementedError("not on this hardware")

    loss = compiled(lambda x: x.tanh().sum(), {"rules": {aten.tanh_backward: fails}})(torch.ones(2, requires_grad=True))
    with pytest.raises(fxhlo.UnsupportedError, match="(?s)tanh_backward.*not on this hardware"):
        loss.backward()


def test_options_of_export(compiled):
    x, options = torch.randn(3), {"decompositions": {torch.ops.fxhlo_tests.opaque_to_compile: lambda x: x + 1}}
    assert_same(compiled(lambda x: opaque(x * 2), options)(x), x * 2 + 1)
    with pytest.raises(fxhlo.InputError, match="out of range"):
        compiled(lambda x, index: x[index], {"checks": True})(x, torch.tensor([3]))


def test_the_cache_spares_a_second_compile(compiled, tmp_path, monkeypatch):
    x, options = torch.randn(3), {"cache": tmp_path / "cache"}
    ours = compiled(lambda x: x.cos(), options)
    assert_same(ours(x), x.cos())
    torch.compiler.reset()
    monkeypatch.setattr(pjrt.Pjrt, "_compile", lambda *args: pytest.fail("compiled again"))
    assert_same(ours(x), x.cos())
    assert compiled.kinds() == ["inference"] * 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mode": "max-autotune"}, "has no modes"),
        ({"options": {"triton.cudagraphs": True}}, "no option 'triton.cudagraphs'.*dump"),
        ({"options": {"weights": "constants"}}, "passes the weights in on every call"),
        ({"options": {"composites": [aten.linear]}}, "aten.linear.default, which torch.compile takes apart"),
    ],
)
def test_settings_that_cannot_be_honoured(settings, message):
    with pytest.raises(Exception, match=message):
        torch.compile(nn.Linear(2, 2), backend="fxhlo", **settings)(torch.ones(2))


def test_linear_algebra_keeps_its_checks():
    compiled, x = torch.compile(lambda x: torch.linalg.inv(x) @ x.sin(), backend="fxhlo"), torch.randn(3, 3)
    torch.testing.assert_close(compiled(x), torch.linalg.inv(x) @ x.sin())
    with pytest.raises(fxhlo.InputError, match="singular"):
        compiled(torch.zeros(3, 3))
