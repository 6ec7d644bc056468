"""Random short programs of views, indexing, broadcasting, promotion, reductions and writes, compared with eager.

Every value is a small whole number, so the comparison is exact. For a long run with new programs each time:

    FXHLO_EXAMPLES=300 pytest tests/test_properties.py
"""

import contextlib
import copy
from typing import NamedTuple

import pytest
import torch
from hypothesis import assume, event, given
from hypothesis import strategies as st
from torch.export import Dim

import fxhlo
from property_settings import SETTINGS
from support import assert_same, cloned

DTYPES = (torch.float32, torch.int64, torch.float16, torch.int32, torch.bool, torch.float64)
LARGEST = 1000  # whole numbers up to this are exact in every dtype


def at(x, axis, index):
    return (slice(None),) * (axis % x.dim()) + (index,)


def like(y, x):
    """A tensor of the shape of `x` and the dtype of `y`, which shares no memory with either."""
    return (x.cumsum(-1) + y.sum()).to(y.dtype)


def positions(n):
    return torch.tensor([n, -1, n, 0])


def assign(x, index, new):
    x[index] = new
    return x


# Each step takes two earlier tensors, an axis of the first, and a number from -2 to 3.
VIEWS = {
    "slice": lambda x, y, axis, n: x[at(x, axis, slice(n, None))],
    "slice_to": lambda x, y, axis, n: x[at(x, axis, slice(None, n))],
    "stride": lambda x, y, axis, n: x[at(x, axis, slice(n, None, 2))],
    "select": lambda x, y, axis, n: x.select(axis, n),
    "narrow": lambda x, y, axis, n: x.narrow(axis, n, 2),
    "transpose": lambda x, y, axis, n: x.transpose(axis, n),
    "movedim": lambda x, y, axis, n: x.movedim(axis, n),
    "permute": lambda x, y, axis, n: x.permute([(each + n) % x.dim() - x.dim() for each in range(x.dim())]),
    "unsqueeze": lambda x, y, axis, n: x.unsqueeze(n),
    "squeeze": lambda x, y, axis, n: x.squeeze(axis),
    "view": lambda x, y, axis, n: x.view(-1),
    "reshape": lambda x, y, axis, n: x.reshape(-1, x.shape[axis]),
    "flatten": lambda x, y, axis, n: x.flatten(axis),
    "contiguous": lambda x, y, axis, n: x.contiguous(),
    "detach": lambda x, y, axis, n: x.detach(),
    "expand": lambda x, y, axis, n: x.expand(2, *x.shape),
    "split": lambda x, y, axis, n: x.split([1, x.shape[axis] - 1], axis)[n % 2],
    "chunk": lambda x, y, axis, n: x.chunk(2, axis)[n % 2],
    "unbind": lambda x, y, axis, n: x.unbind(axis)[n],
    "diagonal": lambda x, y, axis, n: x.diagonal(n, axis, axis - 1),
    "unfold": lambda x, y, axis, n: x.unfold(axis, 2, n % 3 + 1),
    "broadcast": lambda x, y, axis, n: torch.broadcast_tensors(x, y)[n % 2],
    "to": lambda x, y, axis, n: x.to(DTYPES[n]),
}
VALUES = {
    "clone": lambda x, y, axis, n: x.clone(),
    "add": lambda x, y, axis, n: x + y,
    "outer": lambda x, y, axis, n: x.unsqueeze(-1) * y.flatten()[:2],
    "scale": lambda x, y, axis, n: x * (n, float(n), n > 0)[axis % 3],
    "add_0d": lambda x, y, axis, n: x + y.sum(),
    "maximum": lambda x, y, axis, n: torch.maximum(x, y.amax(n, keepdim=True)),
    "where": lambda x, y, axis, n: torch.where(x > n, like(y, x), x),
    "compare": lambda x, y, axis, n: x <= like(y, x),
    "cat": lambda x, y, axis, n: torch.cat([x, like(y, x)], axis),
    "sum": lambda x, y, axis, n: x.sum(axis, keepdim=n > 0),
    "amin": lambda x, y, axis, n: x.amin([axis, n]),
    "argmax": lambda x, y, axis, n: x.argmax(axis),
    "any": lambda x, y, axis, n: x.any(axis, keepdim=n > 0),
    "sort": lambda x, y, axis, n: x.sort(dim=axis, stable=True, descending=n > 0)[n % 2],
    "roll": lambda x, y, axis, n: x.roll(n, axis).flip(axis),
    "index": lambda x, y, axis, n: x[at(x, axis, positions(n))],
    "index_apart": lambda x, y, axis, n: x[positions(n), ..., positions(axis)[:, None]],
    "gather": lambda x, y, axis, n: x.gather(axis, (x > n).long()),
}
WRITES = {
    "add_": lambda x, y, axis, n: x.add_(like(y, x)),
    "mul_": lambda x, y, axis, n: x.mul_(n),
    "copy_": lambda x, y, axis, n: x.copy_(like(y, x)),
    "fill_": lambda x, y, axis, n: x.fill_(n),
    "clamp_": lambda x, y, axis, n: x.clamp_(min=n),
    "out": lambda x, y, axis, n: torch.add(like(y, x), n, out=x),
    "assign_row": lambda x, y, axis, n: assign(x, at(x, axis, n), y.sum()),
    "assign_slice": lambda x, y, axis, n: assign(x, at(x, axis, slice(n, None, 2)), n),
    "assign_mask": lambda x, y, axis, n: assign(x, x > n, n),
    "assign_index": lambda x, y, axis, n: assign(
        x, at(x, axis, positions(n)), x[at(x, axis, positions(0))].cumsum(axis)
    ),
    "scatter_add_": lambda x, y, axis, n: x.scatter_add_(axis, (x > n).long(), x.clone()),
    "unsqueeze_": lambda x, y, axis, n: x.unsqueeze_(n),
    "transpose_": lambda x, y, axis, n: x.transpose_(axis, n),
}
STEPS = VIEWS | VALUES | WRITES
RESHAPING = ("unsqueeze_", "transpose_")


class Step(NamedTuple):
    name: str
    first: int  # counted back from the newest tensor
    second: int
    axis: int
    number: int


class Steps(torch.nn.Module):
    """Runs the steps on two inputs and a buffer, and returns every tensor as it is at the end."""

    def __init__(self, steps):
        super().__init__()
        self.steps = steps
        self.register_buffer("state", torch.arange(12.0).view(3, 4) % 5)

    def forward(self, a, b):
        given = [b, self.state, a]
        tensors = list(given)
        for name, first, second, axis, number in self.steps:
            x, y = tensors[-1 - first % len(tensors)], tensors[-1 - second % len(tensors)]
            if name in RESHAPING and any(x is tensor for tensor in given):
                x = x[...]  # a module cannot change the shape of an argument
            if name in WRITES and not torch.compiler.is_exporting():
                refuse_undefined_write(name, x)
            result = STEPS[name](x, y, axis % max(x.dim(), 1), number)
            if not any(result is tensor for tensor in tensors):
                tensors.append(result)
        return tensors


def refuse_undefined_write(name, x):
    addresses = torch.arange(x.untyped_storage().nbytes()).as_strided(x.shape, x.stride())
    if name not in ("fill_", *RESHAPING) and addresses.unique().numel() < x.numel():
        raise RuntimeError("several elements share one address")


def inputs(rows, columns, dtypes):
    generator = torch.Generator().manual_seed(rows)
    shapes = (rows, 3, columns), (3, columns)
    return tuple(torch.randint(-3, 4, shape, generator=generator).to(dtype) for shape, dtype in zip(shapes, dtypes))


def valid(steps, calls):
    """The steps that eager runs on every call, and that keep the tensors small and their values exact."""
    kept = []
    for step in steps:
        with contextlib.suppress(RuntimeError, IndexError, ZeroDivisionError):
            module = Steps([*kept, step])
            results = [tensor.clone() for call in calls for tensor in module(*cloned(call))]
            if all(x.numel() < 2000 and x.dim() < 6 and (x.double().abs() <= LARGEST).all() for x in results):
                kept.append(step)
    return kept


def steps_of(table):
    recent = st.sampled_from([0, 0, 0, 1, 1, 2, 3, 4, 5, 6])
    return st.builds(
        Step, st.sampled_from(list(table)), recent, st.integers(0, 9), st.integers(0, 3), st.integers(-2, 3)
    )


# In each round a write is likely to go through the views that were just taken.
rounds = st.tuples(st.lists(steps_of(VIEWS), min_size=1, max_size=3), steps_of(WRITES), steps_of(VALUES))
programs = st.lists(rounds, min_size=2, max_size=4).map(
    lambda rounds: [step for views, *rest in rounds for step in (*views, *rest)]
)
dtype_pairs = st.tuples(st.sampled_from(DTYPES), st.sampled_from(DTYPES))


def exported(module, call, shapes=None):
    try:
        return torch.export.export(copy.deepcopy(module), cloned(call), dynamic_shapes=shapes)
    except Exception:
        event("torch.export cannot capture it")
        assume(False)


def assert_same_call(program, module, call):
    ours, theirs = cloned(call), cloned(call)
    assert_same(program(*ours), module(*theirs), rtol=0, atol=0)
    assert_same((ours, program.weights["state"]), (theirs, module.state), rtol=0, atol=0)


@SETTINGS
@given(programs, dtype_pairs)
def test_static_programs(steps, dtypes):
    calls = [inputs(5, 4, dtypes)] * 2
    module = Steps(valid(steps, calls))
    program = fxhlo.import_program(exported(module, calls[0]))
    for call in calls:
        assert_same_call(program, module, call)


@SETTINGS
@given(programs, dtype_pairs, st.sampled_from([(6, 7), (7, 4), (4, 5), (2, 2)]))
def test_dynamic_programs(steps, dtypes, sizes):
    first, second = inputs(5, 4, dtypes), inputs(*sizes, dtypes)
    module = Steps(valid(steps, [first, second]))
    captured = exported(module, first, ({0: Dim.AUTO, 2: Dim.AUTO}, {1: Dim.AUTO}))
    program = fxhlo.import_program(captured)
    assert_same_call(program, module, first)
    try:
        assert_same_call(program, module, second)
        event("ran at a second size")
    except fxhlo.InputError:
        with pytest.raises((AssertionError, RuntimeError)):  # only sizes that torch refuses too may be refused
            captured.module()(*cloned(second))
