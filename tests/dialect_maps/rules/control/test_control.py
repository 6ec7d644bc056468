"""Branches and loops become regions, nested and at any size."""

import pytest
import torch
from torch import nn
from torch._higher_order_ops import associative_scan, scan
from torch._higher_order_ops import map as map_rows
from torch.fx.experimental.proxy_tensor import make_fx

import fxhlo
from support import assert_matches_eager

ROWS = ({0: "n"},)


def rows(*counts, sign=1):
    return [(torch.rand(count, 3) * sign * (-1) ** index,) for index, count in enumerate(counts)]


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3).requires_grad_(False)

    def forward(self, x):
        def positive(x):
            return torch.cond(x.shape[0] > 4, lambda: self.layer(x).relu_(), lambda: x.flip(0) * x.shape[0])

        return torch.cond(x.sum() > 0, positive, lambda x: x.cumsum(0), (x,))


def test_cond_on_data_and_on_size():
    program = assert_matches_eager(Branching(), *rows(3, 4, 6, 2, 2), dynamic_shapes=ROWS)
    assert program.op_counts()["stablehlo.if"] == 2


def test_while_loop_with_a_branch_and_an_int_inside():
    def model(x):
        def step(index, h):
            return index + 1, torch.cond(h.sum() > 2, lambda: h / 2, lambda: h + index)

        count, h = torch.while_loop(lambda index, h: index < x.shape[0], step, (0, x))
        return h * count

    program = assert_matches_eager(model, *rows(3, 5, 2), dynamic_shapes=ROWS)
    assert program.op_counts()["stablehlo.while"] == 1


def test_a_loop_may_not_run_at_all():
    def model(x, limit):
        return torch.while_loop(lambda h: h.sum() < limit, lambda h: (h * 2,), (x,))

    assert_matches_eager(model, *((torch.ones(2), torch.tensor(limit)) for limit in (9.0, 0.0, 100.0)))


def test_scan_and_map_nested():
    def model(x):
        def step(total, row):
            scaled = map_rows(lambda each, factor: each * factor.sum(), x, row)
            return total * 0.5 + row, scaled.sum(0) + total

        return scan(step, torch.zeros(3), x, reverse=True)

    program = assert_matches_eager(model, *rows(4, 6, 2), dynamic_shapes=ROWS)
    assert program.op_counts()["stablehlo.while"] == 2


def linear_recurrence(earlier, later):
    return earlier[0] * later[0], later[0] * earlier[1] + later[1]


def recurrence_by_hand(x):
    steps = [(x[0], x[0].cos())]
    for row in x[1:]:
        steps.append(linear_recurrence(steps[-1], (row, row.cos())))
    return [torch.stack(part) for part in zip(*steps)]


def test_associative_scan_as_a_region():
    """Torch's own front end keeps the op whole only for GPU tensors, so this calls the op itself."""

    def model(x):
        def combine(*rows):
            return list(linear_recurrence(rows[:2], rows[2:]))

        return torch.ops.higher_order.associative_scan(combine, [x, x.cos()], ())

    graph, x = make_fx(model, tracing_mode="symbolic")(torch.rand(5, 3)), torch.rand(7, 4)
    program = fxhlo.import_graph(graph, (torch.rand(5, 3),))
    assert program.op_counts()["stablehlo.while"] == 1
    torch.testing.assert_close(list(program(x)), recurrence_by_hand(x))


def test_associative_scan_unrolled_by_torch():
    def model(x):
        return associative_scan(linear_recurrence, (x, x.cos()), 0, combine_mode="generic")

    x = torch.rand(5, 3)
    torch.testing.assert_close(list(fxhlo.export(model, (x,))(x)), recurrence_by_hand(x))


def test_an_unsupported_op_in_a_branch_is_located():
    def model(x):
        return torch.cond(x.sum() > 0, lambda: x.sin(), lambda: x.cos())

    with pytest.raises(fxhlo.UnsupportedError, match=r"aten.cos.default \(1 node\)[\s\S]*test_control.py"):
        fxhlo.export(model, (torch.ones(2),), rules={torch.ops.aten.cos: lambda x: None.cos()})
