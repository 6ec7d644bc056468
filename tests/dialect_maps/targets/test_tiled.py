import re

import torch

from support import assert_matches_eager

TILED = {"target": "tiled"}


def steps(program):
    """The composites of @main in order, each as its one attribute."""
    main = program.text().partition("func.func private")[0]
    return re.findall(r'"tiled\.\w+" [^{]*\{composite_attributes = \{\w+ = "?([^"}]*)', main)


def test_repeats_follow_from_the_shapes():
    def function(row, column, scalar):
        expanded = row.expand(3, 4), row.expand(2, 3, -1), column.expand(-1, 5), row.expand(1, 1, 4), row.expand(0, 4)
        return *expanded, scalar.expand(2), row.expand_as(column.expand(2, 4).expand(2, 4)), row.expand(-1, 4)

    program = assert_matches_eager(function, (torch.randn(1, 4), torch.randn(2, 1), torch.tensor(3)), options=TILED)
    assert steps(program) == ["[3, 1]", "[2, 3, 1]", "[1, 5]", "[1, 1, 1]", "[0, 1]", "[2]", "[2, 1]"]


def test_layouts_are_converted_only_where_they_differ():
    def function(x, y):
        twice = x.sin().expand(3, 4).contiguous().expand(2, 3, 4)
        return twice * y, twice + 1, twice, y

    program = assert_matches_eager(function, (torch.randn(1, 4), torch.randn(2, 3, 4)), options=TILED)
    assert steps(program) == ["tile", "row_major", "[3, 1]", "[2, 1, 1]", "tile", "tile", "row_major", "row_major"]


def test_dynamic_repeats_are_filled_in_by_specialising():
    def function(row, x):
        return row.expand(x.shape[0], -1) + x, x.expand(x.shape[0], -1)

    calls = [(torch.randn(1, 4), torch.randn(n, 4)) for n in (3, 5, 1)]
    program = assert_matches_eager(function, *calls, dynamic_shapes=[None, {0: "n"}], options=TILED)
    assert steps(program.specialize(n=7)) == ["[7, 1]", "tile", "tile", "row_major"]


def test_state_and_branches():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(1, 2))

        def forward(self, x):
            self.total += x.sum(0)
            return torch.cond(x.sum() > 0, lambda t: t.expand(3, 2) * 2, lambda t: t.expand(3, 2) - 1, (self.total,))

    program = assert_matches_eager(Model(), (torch.ones(3, 2),), (-torch.ones(3, 2),), options=TILED)
    assert steps(program).count("[3, 1]") == 2
