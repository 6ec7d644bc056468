"""Reading and writing at positions that tensors give."""

import math

import pytest
import torch

import fxhlo
from support import assert_matches_eager, first_trace

ROWS = {0: "rows"}


def test_negative_and_separated_indices():
    def function(x, i, j):
        y = x.clone()
        y[i, :, j] = x[0, :, 0]
        return x[i], x[i, :, j], x[:, i[:, None], j.int()], y, x.take(j), x.index_fill(2, j, 3), x.put(j, x[0, 0, :2])

    calls = [(torch.randn(rows, 5, 6), torch.tensor([-1, 1]), torch.tensor([-6, 4])) for rows in (4, 2)]
    assert_matches_eager(function, *calls, dynamic_shapes=(ROWS, None, None))


@pytest.mark.parametrize("options", [{}, {"dynamic_shapes": (ROWS, {0: "n"}, {0: "n"})}])
def test_the_last_of_several_writes_to_an_element_wins(options):
    def function(x, index, new):
        return (
            x.index_put((index,), new),
            x.index_put((index[:, None], index[None, :3] % 2), new),
            x.index_copy(0, index, new),
            x.scatter(0, index[:, None].expand(-1, 3), new),
            x.put(index, new[:, 0]),
        )

    calls = [(torch.randn(4, 3), torch.tensor([2, 0, 2, 2, 0]), torch.randn(5, 3))]
    if options:
        calls.append((torch.randn(2, 3), torch.ones(7, dtype=torch.int64), torch.randn(7, 3)))
    assert_matches_eager(function, *calls, **options)


def test_a_single_write_is_one_scatter():
    program = fxhlo.export(
        lambda x, index, new: x.index_copy(1, index, new),
        (torch.zeros(2, 8), torch.tensor([3]), torch.ones(2, 1)),
    )
    assert (program.op_counts()["stablehlo.scatter"], program.op_counts()["stablehlo.gather"]) == (1, 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
def test_every_reduction_with_and_without_self(dtype):
    def function(x, index, new):
        pairs = [(how, own) for how in ("prod", "mean", "amax", "amin") for own in (True, False)]
        return (
            [x.scatter_reduce(-1, index, new, how, include_self=own) for how, own in [*pairs, ("sum", False)]],
            [x.index_reduce(1, index[0], new[:, :4], how, include_self=own) for how, own in pairs],
            x.scatter_add(1, index, new),
            x.scatter(1, index, 3, reduce="multiply"),
            x.index_add(1, index[1], new[:, :4], alpha=-2),
        )

    x, new = ((torch.randn(3, size) * 5).to(dtype) for size in (5, 6))
    if dtype.is_floating_point:
        x[0, 3], x[0, 1], new[1, 0] = math.nan, math.inf, math.nan
    assert_matches_eager(function, (x, torch.tensor([[3, 0, 3, 3], [1, 1, 4, 0]]), new))


def test_scatter_and_gather_mix_vectors_and_0d_tensors():
    def function(vector, single, index):
        zero = index * 0
        return (
            vector.gather(0, index),
            single.gather(0, zero.expand(3)),
            vector.scatter(0, index, single),
            single.scatter_add(0, zero.expand(3), vector),
            single.index_add(0, zero, single),
            vector.index_copy(0, index, single),
        )

    assert_matches_eager(function, (torch.randn(3), torch.randn(()), torch.tensor(2)))


def test_assignment_through_a_mask_needs_no_measured_size():
    def function(x, mask, row):
        a, b, c, d = (x.clone() for _ in range(4))
        a[mask] = 7.0
        b[mask] = row
        c[:, mask[0]] = row
        d[mask[:, 0], :, torch.tensor([-1])] = row[:3]
        return a, b, c, d, x.index_put((mask,), row, accumulate=True), x.masked_scatter(mask[..., None], x.flip(0))

    some = torch.tensor([[True, False, True], [False, False, True], [True, True, False], [False, True, False]])
    calls = [(torch.randn(len(mask), 3, 4), mask, torch.randn(4)) for mask in (some, some[:2] & False, some | True)]
    program = assert_matches_eager(function, *calls, dynamic_shapes=(ROWS, ROWS, None))
    assert all(slot.role != "size" for slot in program.signature.arguments)


def test_a_value_for_each_true_element():
    def function(x, rows, columns, new):
        return (
            x.index_put((rows,), new[:, None]),
            x.index_put((rows, columns), new),
            x.index_put((rows, torch.tensor([[1, 1], [0, 2]])), new, accumulate=True),
        )

    rows = torch.tensor([False, True, False, True])
    calls = [(torch.randn(4, 3), rows, torch.tensor(columns) > 0, torch.randn(2)) for columns in ([1, 0, 1], [0, 1, 0])]
    program = assert_matches_eager(function, *calls)
    assert all(slot.role != "size" for slot in program.signature.arguments)


def test_numbers_read_from_tensors_index_without_a_measured_size():
    def function(x, where):
        at = where.item()
        torch._check(at >= 0)
        torch._check(at + 2 <= x.shape[0])
        y = x.clone()
        y[at : at + 2] = at
        return x * at, x[at], x[at : at + 2], x.narrow(0, at, 2), x.roll(at, 0), y, torch.nonzero_static(x > 0, size=9)

    program = assert_matches_eager(function, *[(torch.randn(5, 3), torch.tensor(at)) for at in (1, 3, 0)])
    assert all(slot.role != "size" for slot in program.signature.arguments)


@pytest.mark.parametrize("shapes", [None, ({0: "n"},)])
def test_slices_with_the_largest_bounds(shapes):
    x = torch.arange(5)
    assert_matches_eager(lambda x: (x[-(2**62) :: 2**62], x[1 : 2**63 - 1 : 2**40]), (x,), dynamic_shapes=shapes)
    with pytest.raises(fxhlo.UnsupportedError, match="overflows"):
        fxhlo.export(lambda x: x[:: 2**63 - 1], (x,), dynamic_shapes=shapes)


def test_squeezing_a_symbolic_size_that_was_one():
    shapes = ({0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO},)
    calls = [(torch.randn(size),) for size in ((5, 3), (4, 2))]
    program = assert_matches_eager(lambda x: x[3::2].squeeze(0), *calls, dynamic_shapes=shapes)
    with pytest.raises(fxhlo.InputError):
        first_trace(program)(torch.randn(6, 3))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_terms_are_summed_in_float32(dtype):
    """Eager's own count stalls in some of these, so the exact one is the reference."""

    def totals(x, index, ones):
        every = index[:, None].expand_as(ones)
        return (
            x.scatter_add(0, every, ones),
            x.scatter(0, every, 1, reduce="add"),
            x.scatter_reduce(0, every, ones * 3, "mean", include_self=False),
            x.index_add(0, index, ones, alpha=2),
            x.index_put((index,), ones, accumulate=True),
            x.put(index, ones[:, 0], accumulate=True),
            torch.ops.aten.embedding_dense_backward(ones, index, 2, -1, False),
            torch.ops.aten.unfold_backward(ones.view(-1, 64).repeat(4, 8), [1023], 0, 512, 1),
        )

    x, index, ones = torch.zeros(2, 2), torch.zeros(4096, dtype=torch.long), torch.ones(4096, 2)
    args = x.to(dtype), index, ones.to(dtype)
    for ours, exact in zip(fxhlo.export(totals, args)(*args), totals(x, index, ones), strict=True):
        assert torch.equal(ours, exact.to(dtype))
