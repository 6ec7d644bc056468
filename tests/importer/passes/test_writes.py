"""In-place ops, views that see them, and ops that address memory."""

import math

import pytest
import torch

import fxhlo
from support import assert_matches_eager, assert_same

ROWS = {0: "rows"}


def matrices(*rows):
    return [(torch.randn(count, 6),) for count in rows]


def through_pieces(x):
    first, second = x.split([2, 4], 1)
    early = x[1]
    second.mul_(2)
    x.unbind(1)[-1].add_(first[:, 0])
    x.chunk(3, dim=-1)[1].t()[0].zero_()
    x.narrow(0, -2, 2).neg_()
    x[:, :2].diagonal().sub_(1)
    x.view(-1, 2, 3).movedim(2, 0).mT[1].add_(5)
    x.T[2].add_(7)
    return first, second, early


def test_writes_through_pieces_reach_the_input_and_earlier_views():
    assert_matches_eager(through_pieces, *matrices(4, 3), dynamic_shapes=(ROWS,))


def test_a_program_loaded_from_a_file(tmp_path):
    class Pieces(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("seen", torch.zeros(2, 6))

        def forward(self, x):
            self.seen.t().reshape(-1).add_(100)  # a copy
            self.seen.reshape(-1)[6:].add_(x[0])
            return through_pieces(x), self.seen.clone().unsqueeze_(0)

    shapes = ({0: torch.export.Dim.DYNAMIC},)
    torch.export.save(torch.export.export(Pieces(), *matrices(4), dynamic_shapes=shapes), tmp_path / "pieces.pt2")
    program, eager = fxhlo.import_program(torch.export.load(tmp_path / "pieces.pt2")), Pieces()
    for (ours,) in matrices(4, 3):
        theirs = ours.clone()
        assert_same((program(ours), ours), (eager(theirs), theirs))


def test_a_write_shows_in_every_copy_of_an_element():
    def function(x, y):
        repeated, windows = x.expand(3, -1, -1), y.unfold(1, 3, 1)
        repeated[0].copy_(y)
        windows[:, 1].neg_()
        y.as_strided((2, 2), (1, 1)).fill_(9)
        torch.broadcast_tensors(repeated, y)[1][2, 1].add_(1)
        torch.einsum("ii->i", y[:, 3:]).mul_(3)
        return repeated, windows, x.signbit(), y.signbit()

    x = torch.tensor([[math.nan, 0.0, 1.0, 2.0, 3.0]] * 2)
    assert_matches_eager(function, (x, torch.tensor([[1.0, -0.0, 0.0, 4.0, math.nan]] * 2)))


def test_a_write_whose_result_depends_on_its_order_is_refused():
    with pytest.raises(fxhlo.UnsupportedError, match="share one address"):
        fxhlo.export(lambda x: x.unfold(1, 3, 1).add_(1), *matrices(2))


def test_reshape_shares_memory_only_where_strides_allow():
    def function(x):
        y = x * 2
        copied, viewed = y.t().reshape(-1), y[1:].reshape(-1)
        copied.add_(1)
        viewed.mul_(3)
        y[:, ::2].contiguous().zero_()
        y.float().sub_(1)
        y.double().zero_()
        return y, copied, viewed

    assert_matches_eager(function, *matrices(4, 3), dynamic_shapes=(ROWS,))


def test_in_place_changes_of_shape():
    def function(x):
        y = x[:, None].clone()
        row = y[0]
        y.squeeze_(1).t_()
        y[0] += 1
        row.unsqueeze_(0).mul_(2)
        return y, row, y.as_strided((2, 2), (1, 7), 1)

    assert_matches_eager(function, *matrices(4, 3), dynamic_shapes=(ROWS,))


def test_changing_the_shape_of_an_input_is_refused():
    with pytest.raises(fxhlo.UnsupportedError, match="shape or strides of an input"):
        fxhlo.export(lambda x: x.t_() + 1, *matrices(2))
    with pytest.raises(fxhlo.UnsupportedError, match="shape or strides of an input"):
        fxhlo.export(lambda x: x.mul_(2).t_() + 1, *matrices(2))


def test_an_input_may_change_its_shape_and_change_it_back():
    assert_matches_eager(lambda x: x.unsqueeze_(0).cumsum_(1).squeeze_(0).add_(1) * 2, *matrices(4))


def test_writes_through_views_of_another_dtype():
    def function(x):
        pairs = torch.view_as_complex(x.view(-1, 3, 2))
        pairs.imag[0] += 1
        pairs.mH[1].mul_(2j)
        pairs.conj()[1].add_(1j)
        x.view(torch.int32)[-1].bitwise_and_(0x7FFFFFFF)
        return pairs

    assert_matches_eager(function, *matrices(3))


def test_ops_that_address_memory_see_the_base_of_a_view():
    def function(x):
        base = x.t() * 2
        window = base[1:].as_strided((3, 2), (2, 7))
        scattered = torch.as_strided_scatter(base[2:], x[0, :4], (4,), (3,), 3)
        window.add_(1)
        return window, scattered, base, torch.as_strided_copy(base.t(), (2, 3), (7, 2), 1)

    program = assert_matches_eager(function, *matrices(4))
    with pytest.raises(fxhlo.InputError, match="as_strided"):
        program(torch.randn(6, 4).t())


def test_resize_keeps_the_order_of_memory():
    def function(x):
        grown, shared = x.t().clone().resize_(5, 6), x + 1
        grown[4:] = 1
        row = shared[0]
        shared.resize_(2, 2).zero_()
        return grown, row, shared, x.clone().resize_as_(row)

    assert_matches_eager(function, *matrices(4))


def test_out_arguments():
    def function(x):
        values, indices, wide = (
            torch.empty(0),
            torch.empty(0, dtype=torch.int64),
            torch.zeros(2, 6, dtype=torch.float64),
        )
        torch.sort(x, out=(values, indices))
        torch.add(x[0], x[1], out=wide[1])
        return values, indices, wide

    assert_matches_eager(function, *matrices(3))
