"""Without an op that moves, sums or sorts, a module gives what XLA gives with it."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from fxhlo.transforms import editing, modules
from fxhlo.transforms.folding import fold
from fxhlo.transforms.legalizing import indexing, legalize, table
from fxhlo_maps import hlo
from fxhlo_maps.targets import OpSet
from raw_modules import YOUNG, built, difference, from_jax, run, used

RANDOM = np.random.default_rng(0)


def awkward(*shape):
    """Small whole numbers, whose sums are exact in any order, among zeros of both signs, infinities and NaN."""
    numbers = [*range(-9, 10), 0.0, -0.0, -0.0, -0.0, np.inf, -np.inf, np.nan]
    return RANDOM.choice(np.array(numbers, np.float32), shape)


def whole(*shape, dtype=np.float32):
    return RANDOM.integers(-5, 6, shape).astype(dtype)


def assert_same_in(ops, function, *arrays, units=0):
    """And the same again if the arguments are constants, and so are folded."""
    expected, module = run(from_jax(function, *arrays), *arrays), from_jax(function, *arrays)
    assert not used(module) <= set(ops)
    legalize(module, OpSet(ops))
    assert used(module) <= set(ops)
    fold(fixed := from_jax(lambda: function(*map(jnp.asarray, arrays))))
    for results in (run(module, *arrays), run(fixed)):
        problems = [(at, difference(*pair, units=units)) for at, pair in enumerate(zip(results, expected, strict=True))]
        assert not [each for each in problems if each[1]]
    return module, fixed


def without(*names, but=()):
    return [name for name in (*YOUNG, *but) if name not in names]


@pytest.fixture(params=["by selecting", "by multiplying, in pieces"])
def either_way(request, monkeypatch):
    if request.param != "by selecting":
        monkeypatch.setattr(indexing, "_FEW_TERMS", 0)
        monkeypatch.setattr(indexing, "_WIDE", 1)
        monkeypatch.setattr(table, "LARGEST", 40)


def moves(x, at):
    fill = np.float32(-0.0)
    return [
        lax.pad(x, fill, [(1, -2, 0), (-3, 2, 2)]),
        lax.rev(x, [0, 1]),
        lax.transpose(x, [1, 0]),
        lax.slice(x, [1, 2], [4, 19], [2, 3]),
        lax.concatenate([x, x[:2], -x], 0),
        lax.broadcast_in_dim(x[:, :1], [3, 5, 7], [1, 2]),
        *(lax.dynamic_slice(x, [at[n], at[n + 1]], [2, 6], allow_negative_indices=False) for n in range(3)),
        *(lax.dynamic_update_slice(x, -x[:n, :4], [at[n], at[n - 1]], allow_negative_indices=False) for n in (1, 3)),
    ]


@pytest.mark.parametrize(
    "ops",
    [
        YOUNG,
        without("transpose", "concatenate", "slice", but=["pad"]),
        without("concatenate", "slice", but=["dynamic_update_slice", "gather"]),
        without("broadcast_in_dim", "iota"),
    ],
    ids=["young", "pad", "gather", "no broadcast"],
)
def test_moves(ops):
    _, fixed = assert_same_in(ops, moves, awkward(5, 19), np.array([2, 11, -4, 70], np.int32))
    assert used(fixed) == {"constant"}


def test_gathers(either_way):
    def gathers(x, rows, points):
        gather = functools.partial(lax.gather, mode="promise_in_bounds")  # which leaves the op to clamp
        numbers = lax.GatherDimensionNumbers
        return [
            gather(x, rows[..., None], numbers((2, 3), (0,), (0,)), (1, 3, 4)),
            gather(x > 0, rows[..., None].astype(np.uint8), numbers((0, 3), (1,), (1,)), (6, 1, 4)),
            gather(x, points, numbers((0, 2), (1,), (2, 0)), (2, 1, 3)),
            gather(x, points[:3, :1], numbers((1,), (0,), (0,), (1,), (0,)), (1, 1, 2)),
            gather(x, np.array([[2], [1], [0], [1], [9]]), numbers((1, 2), (0,), (0,)), (1, 3, 4)),
        ]

    rows, points = np.array([[0, 5, -1], [9, 2, 2]]), np.array([[0, 1], [3, 7], [-2, 3], [1, 4]], np.int32)
    _, fixed = assert_same_in(YOUNG, gathers, awkward(6, 3, 4), rows, points)
    assert used(fixed) == {"constant"}


def test_scatters(either_way):
    def scatters(x, rows, updates):
        by_row = lax.ScatterDimensionNumbers((1,), (0,), (0,))
        batched = lax.ScatterDimensionNumbers((), (0,), (0,), (1,), (1,))
        each = jnp.stack([rows, rows[::-1]] * 4, 1)[..., None]
        return [
            *(f(x, rows[:, None], updates, by_row) for f in (lax.scatter, lax.scatter_add, lax.scatter_mul)),
            lax.scatter_add(jnp.full_like(x, -0.0), rows[:, None], updates * 0, by_row),
            lax.scatter_add(x, each, updates, batched),
            lax.scatter_max((x > 0).astype(np.int8), each, (updates > 0).astype(np.int8) * 2, batched),
        ]

    _, fixed = assert_same_in(YOUNG, scatters, awkward(6, 8), np.array([4, 0, 4, -1, 6, 4, 2]), awkward(7, 8))
    assert used(fixed) == {"constant"}


@pytest.mark.parametrize("ops", [YOUNG, without("reduce"), without("reduce", "dot_general")], ids=range(3))
def test_reductions(ops):
    def reductions(x, n):
        window, plain = (
            lax.reduce_window,
            lax.select(x == 0, lax.full_like(x, 0), x),
        )  # XLA's extreme of two zeros is either
        return [
            x.sum(1),
            plain.min((0, 1)),
            *lax.reduce((n, n * n), (np.int8(0), np.int8(-128)), lambda a, b: (a[0] ^ b[0], lax.max(a[1], b[1])), [1]),
            window(plain, -np.inf, lax.max, (2, 3), (2, 1), [(1, 0), (1, 2)], (1, 2), (1, 2)),
            window(n, np.int8(0), lax.add, (1, 13), (1, 2), [(0, 0), (12, 0)]),
        ]

    _, fixed = assert_same_in(ops, reductions, awkward(5, 7), whole(3, 21, dtype=np.int8) * 20)
    assert used(fixed) == {"constant"}


@pytest.mark.parametrize("length", [1, 2, 11])
def test_sorting_is_stable(length):
    def sort(keys, x):
        return lax.sort([keys, x], 0, is_stable=True, num_keys=1)

    _, fixed = assert_same_in(YOUNG, sort, whole(length, 3, dtype=np.int32) // 2, awkward(length, 3))
    assert used(fixed) == {"constant"}


@pytest.mark.parametrize("ops", [YOUNG, without("dot_general"), without("dot_general", but=["dot"])], ids=range(3))
def test_products(ops, monkeypatch):
    monkeypatch.setattr(table, "LARGEST", 900)

    def products(x, kernel):
        convolve = lax.conv_general_dilated
        return [
            convolve(x, kernel, (2, 1), [(1, 2), (-1, 1)], (1, 2), (2, 1), feature_group_count=2),
            convolve(x[:, :2], kernel, (1, 1), "SAME", batch_group_count=2),
            convolve(x, x[:, :, :5, :4], (1, 1), "VALID", dimension_numbers=("CNHW", "IOHW", "HWNC")),
            jnp.einsum("abcd,aecd->aeb", x, x),
        ]

    x = whole(2, 4, 7, 6)
    x[1, 2, 6, 0] = np.nan
    assert_same_in(ops, lambda *arrays: [each + 0.0 for each in products(*arrays)], x, whole(6, 2, 3, 2))


def test_loops_of_a_known_length_are_unrolled():
    def triangle(x):
        def step(row, total):
            return hlo.for_loop(row, lambda index, y: [y + hlo.select_index(x, 0, index)], hlo.barrier([total]))

        return hlo.for_loop(4, step, [hlo.select_index(x, 0, 3)])

    x = whole(4, 3)
    legalize(module := built(triangle, x), OpSet(["slice", "reshape", "add"]))
    assert modules.op_counts(module)["stablehlo.add"] == 6
    assert not difference(*run(module, x), x[3] + 3 * x[0] + 2 * x[1] + x[2])


def test_the_side_of_a_branch_that_is_not_taken_cannot_trap():
    def quotient(x, y):
        return hlo.cond(y != 0, lambda: [x / y], lambda: [x], [x.type])

    x = np.array([7, -9], np.int32)
    legalize(module := built(quotient, x, np.array(0, np.int32)), OpSet(YOUNG))
    assert used(module) <= set(YOUNG)
    assert [run(module, x, np.array(y, np.int32))[0].tolist() for y in (0, 2)] == [[7, -9], [3, -4]]


def test_a_reduction_keeps_a_body_of_one_op():
    x, n = np.where(whole(3, 9) > 3, np.nan, whole(3, 9) + 0.5).astype(np.float32), whole(3, 4, dtype=np.int32)
    module, _ = assert_same_in(YOUNG, lambda x, n: [x.min(1), n.min(0)], x, n)
    assert all(
        editing.folds_by(each, "maximum") for each in modules.operations_in(module.operation, "stablehlo.reduce")
    )
