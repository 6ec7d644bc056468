"""Nothing is left for a consumer to fold, and no bit of a result changes."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fxhlo
import young_compilers
from fxhlo.lowering import constants
from fxhlo.transforms import editing, modules, serializing
from fxhlo.transforms.folding import elementwise, fold
from fxhlo_maps import hlo
from raw_modules import built, difference, edge_values, run, used
from raw_modules import elementwise as emitted
from shrunk_models import shrunk
from support import assert_matches_eager, assert_same

EXACT = "add subtract multiply maximum minimum compare select"
OPEN = "exponential exponential_minus_one log log_plus_one logistic sine cosine tan tanh atan2 power rsqrt cbrt".split()
FLOATS = f"{EXACT} negate abs sign divide remainder sqrt floor ceil round_nearest_even round_nearest_afz is_finite"
BITS = f"{EXACT} and or xor not shift_left shift_right_logical shift_right_arithmetic negate clamp"
NAMES = {"float32": [*FLOATS.split(), *OPEN], "bfloat16": FLOATS.split(), "int8": BITS.split(), "uint64": BITS.split()}
NAMES |= {"bool": "and or xor not compare".split(), "complex64": "add subtract negate real imag select".split()}


@pytest.mark.parametrize("dtype", NAMES)
def test_each_op_folds_to_what_xla_gives(dtype):
    kind, names = getattr(torch, dtype), NAMES[dtype]
    with np.errstate(over="ignore"):
        arrays = [x[::2].astype(hlo.numpy_dtype(kind)) for x in edge_values(dtype.replace("bfloat16", "float32"))]

    def all_of_them(*values):
        return [emitted(name, *values)[0] for name in names]

    fold(module := built(lambda: all_of_them(*(hlo.constant(x, kind) for x in arrays))))
    assert used(module) == {"constant"}
    problems = {}
    for name, ours, theirs in zip(names, run(module), run(built(all_of_them, *arrays), *arrays)):
        if name in ("maximum", "minimum"):  # XLA's extreme of two zeros is either
            ours, theirs = (np.where((arrays[0] == 0) & (arrays[1] == 0), arrays[0], x) for x in (ours, theirs))
        problems[name] = difference(ours, theirs, arrays[:2], 16 * (name in OPEN))
    assert not {name: found for name, found in problems.items() if found}


def test_every_op_that_folds_is_tested():
    tested = {name for names in NAMES.values() for name in names}
    assert elementwise.NAMES - tested == {"convert", "bitcast_convert", "complex"}  # which the sweep covers


def test_what_the_specification_leaves_open_is_left_to_the_back_end():
    def undefined():
        whole = hlo.constant([1, 0], torch.int32)
        return [whole / whole, hlo.convert(hlo.constant([3e9, 1], torch.float32), torch.int32, in_range=True)]

    fold(module := built(undefined))
    assert used(module) == {"constant", "divide", "convert"}


def test_only_identities_that_keep_every_bit_go():
    x = torch.tensor([-0.0, 0.0, math.inf, math.nan, 1.5])

    def same(x, n):
        mask = (x > 0) & torch.ones(5, dtype=torch.bool)
        return (
            (x * 1.0 / 1 - 0.0 + -0.0)[torch.arange(5)],
            torch.where(torch.arange(5) >= 0, x, 2),
            (n + 0) * 1 | 0,
            mask,
        )

    def other(x):
        return x + 0.0, x * 0.0, x - x, (x + 1) - 1, x - -0.0

    assert used(assert_matches_eager(same, (x, torch.arange(3)))) == {"constant", "compare"}
    for ours, theirs in zip(fxhlo.export(other, (x,))(x), other(x)):
        assert not difference(ours.numpy(), theirs.numpy())


@pytest.mark.parametrize(
    ("index", "ops"),
    [
        (lambda x: x[torch.arange(1, 6, 2)], {"slice"}),
        (lambda x: x[:, torch.tensor([[1, 2], [1, 2]])], {"slice", "broadcast_in_dim"}),
        (lambda x: x[torch.arange(4), torch.arange(4)], {"constant", "gather"}),
        (lambda x: x[torch.tensor([2, 1])], {"constant", "gather"}),
        (lambda x: x[torch.arange(2), torch.arange(3)[:, None]], {"slice", "transpose"}),
    ],
)
def test_a_gather_of_evenly_spaced_positions_is_a_slice(index, ops):
    assert used(assert_matches_eager(index, (torch.randn(6, 4),))) == ops


def test_constants_stay_small():
    def large(x):
        return x + torch.ones(700, 700).triu() + torch.arange(700.0).sin() + torch.full((700, 700), 2.0) * 3

    program = assert_matches_eager(large, (torch.randn(700, 700),))
    assert len(program.bytecode()) < 5000 and used(program).isdisjoint({"sine", "multiply"})


def fixed_ops(program):
    """Those that depend on no argument, but for constants."""
    main = modules.main_of(module := serializing.from_portable(program.bytecode()))
    fixed = set()
    for each in (view.operation for view in main.regions[0].blocks[0].operations):
        if all(editing.producer(operand) in fixed for operand in each.operands):
            fixed.add(each)
    assert module
    return {each.name.removeprefix("stablehlo.") for each in fixed} - {"constant"}


@pytest.mark.parametrize("name", ["gpt2", "llama", "t5"])
def test_no_op_of_a_model_depends_on_no_argument(name):
    pytest.importorskip("transformers")
    model, make_inputs = shrunk(name)
    program = torch.export.export(model, (), make_inputs(2, 5))
    for weights in ("arguments", "constants"):
        assert not fixed_ops(fxhlo.import_program(program, weights=weights))


def test_a_dynamic_module_is_folded_and_again_once_its_sizes_are_fixed():
    def positions(x):
        return x * 1.0 + (torch.arange(len(x)) + 0).float()

    program = assert_matches_eager(positions, (torch.randn(3),), (torch.randn(5),), dynamic_shapes=({0: "n"},))
    assert "multiply" not in used(program) and program.op_counts()["stablehlo.add"] == 1
    assert used(program.specialize(n=4)) == {"constant", "add"}


def with_statistics(*layers):
    norm = layers[-1]
    for each in (norm.running_mean, norm.running_var, *norm.parameters()):
        each.data.uniform_(0.5, 2)
    return nn.Sequential(*layers, nn.ReLU()).eval()


@pytest.mark.parametrize(
    ("layer", "shape", "options"),
    [
        (lambda: nn.Conv2d(4, 6, 3, groups=2), (2, 4, 5, 5), {}),
        (lambda: nn.Conv2d(4, 6, 1, bias=False), (2, 4, 5, 5), {"dynamic_shapes": ({0: "n"},)}),
        (lambda: nn.ConvTranspose2d(4, 6, 2, stride=2), (2, 4, 3, 3), {"options": {"layout": "nchw"}}),
        (lambda: nn.Conv1d(4, 1, 2), (2, 4, 5), {}),
        (lambda: nn.Linear(4, 6), (6, 4), {}),
    ],
)
def test_batch_norm_folds_into_constant_weights(layer, shape, options):
    layer = layer()
    channels = layer(torch.zeros(shape)).shape[1]
    model = with_statistics(layer, (nn.BatchNorm2d if len(shape) == 4 else nn.BatchNorm1d)(channels))
    options = options | {"options": {"weights": "constants", **options.get("options", {})}}
    program = assert_matches_eager(model, (torch.randn(shape),), **options)
    floats = [line for line in program.text().splitlines() if "f32>" in line]
    assert [sum(f"stablehlo.{name} " in line for line in floats) for name in ("add", "multiply", "reverse")] == [
        1,
        0,
        0,
    ]


def test_no_other_product_is_folded_into_weights():
    class Reused(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.norm = with_statistics(nn.Linear(3, 3), nn.BatchNorm1d(3))[:2]

        def forward(self, x, rows):
            y = self.linear(x)
            return self.norm(y), y, self.linear(-x) * self.norm.weight + 1, self.norm(self.linear(rows))

    program = assert_matches_eager(
        Reused().eval(), (torch.randn(2, 3), torch.randn(2, 3, 3)), options={"weights": "constants"}
    )
    assert program.op_counts()["stablehlo.multiply"] == 3


@pytest.mark.parametrize("large", [2**26, 1000], ids=["inline", "named"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_transposes_fold_into_constant_weights(dtype, large, monkeypatch, tmp_path):
    class Turned(nn.Linear):
        def forward(self, x):
            return x + self.weight.T.flip(0), F.linear(x, self.weight[:, :40].T)

    monkeypatch.setattr(constants, "LARGE_BYTES", large)
    model, x = Turned(50, 40, dtype=dtype), torch.randn(50, 40, dtype=dtype)
    program = assert_matches_eager(model, (x,), options={"weights": "constants"})
    assert used(program).isdisjoint({"transpose", "reverse", "slice"})
    program.save(tmp_path)
    assert_same(fxhlo.load(tmp_path)(x), model(x).__class__(each.detach() for each in model(x)))


@pytest.mark.parametrize("ops", [None, ["constant", "add", "multiply", "slice"]])
def test_the_checker_hands_a_back_end_no_op_that_was_folded(ops):
    def model(x):
        return x[torch.arange(3)] * torch.arange(3.0).exp() + x[:3]

    backend = young_compilers.lacking("exponential", "iota", "gather")
    assert fxhlo.check(model, (torch.randn(4),), backend=backend, ops=ops, every_node=True).ok
    report = fxhlo.check(model, (torch.randn(4),), backend=young_compilers.lacking("exponential", "add"), ops=ops)
    assert [node.op for fault in report.faults for node in fault.nodes] == ["aten.add.Tensor"]
