"""A program that has its model traces it again for a call that its module does not hold for."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import fxhlo
from support import assert_matches_eager, assert_one_module_serves, assert_same, first_trace

BATCHES = [(torch.randn(rows, 3),) for rows in (4, 7, 1, 4)]
BATCH = [{0: "batch"}]


def test_len_int_and_float_of_a_size_stay_dynamic(tmp_path):
    def spread(x):
        return x.view(len(x), -1)[: int(x.shape[0] * 0.5) + 1].sum(0) / float(x.shape[0])

    assert_one_module_serves(spread, BATCHES[:2], tmp_path, dynamic_shapes=BATCH)


def test_composite_ops_that_torch_would_fix_a_size_for(tmp_path):
    def pooled(x):
        return F.max_pool1d(x.T, 2), torch.einsum("bi,ij,bj->b", x, torch.ones(3, 3), x)

    assert_one_module_serves(pooled, BATCHES[:2], tmp_path, dynamic_shapes=BATCH)


@pytest.mark.parametrize("rows", [0, 1])
def test_an_example_of_size_0_or_1_on_a_dynamic_axis(rows, tmp_path):
    assert_one_module_serves(nn.Linear(3, 2), [(torch.randn(rows, 3),), *BATCHES], tmp_path, dynamic_shapes=BATCH)


def by_rows(x):
    return torch.stack([x[row] * row for row in range(x.shape[0])])


def test_a_size_that_python_needs_is_traced_for_each_value(tmp_path):
    with pytest.warns(
        UserWarning, match=f"batch as a Python number at test_retracing.py:{by_rows.__code__.co_firstlineno + 1}"
    ):
        program = assert_matches_eager(by_rows, *BATCHES, dynamic_shapes=BATCH)
    program.save(tmp_path)
    with pytest.raises(fxhlo.InputError, match="needs batch == 4.*test_retracing.py"):
        fxhlo.load(tmp_path)(*BATCHES[1])


def test_a_guard_on_a_size():
    def windows(x):
        return F.pad(x, (0, -x.shape[1] % 4)).view(x.shape[0], -1, 4).sum(-1) if x.shape[1] > 2 else x

    assert_matches_eager(windows, *[(torch.randn(2, n),) for n in (9, 8, 2, 1, 9)], dynamic_shapes=[{1: "n"}])


def test_what_was_not_declared_is_still_refused():
    program = fxhlo.export(lambda x: x if x.shape[0] > 3 else -x, BATCHES[0], dynamic_shapes=[{0: Dim("n", max=8)}])
    assert_same(program(x := torch.randn(2, 3)), -x)
    for x in (torch.randn(9, 3), torch.randn(2, 4), torch.randn(2, 3).double()):
        with pytest.raises(fxhlo.InputError):
            program(x)


class Tally(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.register_buffer("total", torch.zeros(3))
        self.register_buffer("singles", torch.zeros(()))
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        self.total += x.sum(0)
        if x.shape[0] == 1:
            self.singles += 1
        return super().forward(x) + self.total * self.calls + self.singles


def test_the_traces_share_state_and_weights(tmp_path):
    model = Tally()
    program = assert_matches_eager(model, *BATCHES, *BATCHES, dynamic_shapes=BATCH)
    assert (program.weights["singles"], program.weights["calls"], model.calls, model.singles) == (2, 8, 0, 0)
    program.save(tmp_path)
    assert_same(fxhlo.load(tmp_path)(*BATCHES[0]), program(*BATCHES[0]))
    program.reset()
    model.weight.data += 1
    assert_same(program(*BATCHES[2]), model(*BATCHES[2]))


def test_numbers_from_data_that_shape_the_model():
    def grid(x, sides):
        rows, columns = sides.tolist()
        return torch.stack([x.view(rows, columns)[row].sum() for row in range(rows)])

    assert_matches_eager(grid, *[(torch.randn(12), torch.tensor(sides)) for sides in ([3, 4], [2, 6], [3, 4])])


def test_a_call_that_eager_refuses_is_refused():
    program = fxhlo.export(nn.Conv1d(1, 1, 5), (torch.randn(1, 1, 9),), dynamic_shapes=[{2: "n"}])
    with pytest.raises(fxhlo.InputError, match="n = 3"):
        program(torch.randn(1, 1, 3))


def test_the_checker_traces_again_too():
    assert fxhlo.check(Tally(), BATCHES[0], dynamic_shapes=BATCH, more_inputs=[(x, None) for x in BATCHES[1:]]).ok


def resized_to_each(picture, sizes, keep):
    parts = [F.interpolate(picture, size=size, mode="bilinear", antialias=True).flatten() for size in sizes.tolist()]
    return torch.cat([*parts, F.interpolate(picture[:, :, keep], scale_factor=2.0, mode="bicubic").flatten()])


def split_at_marks(x, marks):
    return [part.sum() for part in x.split(marks.nonzero()[:, 0].diff().tolist())]


@pytest.mark.parametrize(
    ("function", "example", "other"),
    [
        (resized_to_each, ([[2, 3], [5, 4]], [True, False, True]), ([[4, 4], [1, 2]], [True, False, False])),
        (split_at_marks, ([1, 0, 1, 0],), ([1, 1, 1, 0],)),
    ],
)
def test_sizes_from_data_that_torch_needs_as_numbers(function, example, other):
    x = torch.rand((1, 1, 3, 3) if function is resized_to_each else 2)
    example, other = ((x, *map(torch.tensor, each)) for each in (example, other))
    program = assert_matches_eager(function, example, other, example)
    with pytest.raises(fxhlo.InputError, match="test_retracing.py"):
        first_trace(program)(*other)


def over_grids(x, grids):
    """As a vision tower goes through the patches of each image."""
    sums, start = [], 0
    for height, width in grids.tolist():
        rows = torch.arange(height)[:, None].expand(height, width).flatten()
        sums.append((x[start : start + len(rows)] * rows).sum())
        start += sum(1 for _ in range(height * width))
    return torch.tensor([sums, [start, 0.5]])


def test_a_table_of_sizes_gives_a_static_module_with_one_check():
    x, example, other = torch.rand(12), torch.tensor([[2, 2], [2, 4]]), torch.tensor([[3, 1], [1, 2]])
    program = assert_matches_eager(over_grids, (x, example), (x + 1, other), (x + 2, example))
    assert "?" not in program.text()
    with pytest.raises(fxhlo.InputError, match="test_retracing.py"):
        first_trace(program)(x, other)


def test_a_write_to_a_table_of_sizes_reaches_the_caller():
    def doubling(x, grids):
        return over_grids(x, grids) + grids.mul_(2).sum()

    assert_matches_eager(doubling, (torch.rand(12), torch.tensor([[2, 2], [2, 4]])))


def test_a_key_that_is_spelt_from_data():
    scales = {"expert_0": 2, "expert_1": 3, "expert_2": 5}

    def routed(x):
        return sum(x * scales[f"expert_{index[0]}"] for index in (x > 0).nonzero())

    assert_matches_eager(routed, (torch.tensor([1.0, -1, 2]),), (torch.tensor([1.0, 1, -2]),))


def test_a_dynamic_size_that_follows_from_a_table():
    def numbered(x, grids):
        return x + torch.cat([torch.tensor([*range(height * width)]) for height, width in grids.tolist()])

    calls = [(torch.rand(4 * images), torch.full((images, 2), 2)) for images in (2, 3)]
    with pytest.warns(UserWarning, match="traces the model again"):
        assert_matches_eager(numbered, *calls, dynamic_shapes=({0: "patches"}, {0: "images"}))


def test_a_table_that_depends_on_the_first_call_is_not_made_afresh():
    class Ramp(torch.nn.Module):
        table = None

        def forward(self, x):
            if self.table is None or self.table.shape[0] < x.shape[0]:
                self.table = torch.linspace(0, 1, x.shape[0])
            return x + self.table[: x.shape[0]]

    with pytest.warns(UserWarning):
        program = fxhlo.export(Ramp(), (torch.zeros(6),), dynamic_shapes=({0: "n"},))
    torch.testing.assert_close(program(torch.zeros(6)), torch.linspace(0, 1, 6))
    with pytest.raises(fxhlo.InputError, match="keeps table from call to call"):
        program(torch.zeros(3))


class Smoothed(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = None

    def forward(self, x):
        total = by_rows(x).sum(0)
        self.mean = total if self.mean is None else self.mean / 2 + total
        return self.mean + x


class Handover(nn.Module):
    """One path only replaces what the other reads."""

    def __init__(self):
        super().__init__()
        self.last, self.calls = torch.zeros(3), 0

    def forward(self, x):
        if x.shape[0] == 1:
            self.last = x[0] * 2
            return x * self.calls
        self.calls += 1
        x, self.last = x + self.last * self.calls, x.sum(0)
        return x


@pytest.mark.filterwarnings("ignore:the model needs the dynamic size")
@pytest.mark.parametrize("kind", [Smoothed, Handover])
def test_the_traces_share_what_the_model_keeps_in_python(kind):
    program = assert_matches_eager(kind(), *BATCHES, *BATCHES, dynamic_shapes=BATCH)
    program.reset()
    assert_same(program(*BATCHES[2]), kind()(*BATCHES[2]))


class Recorded(nn.Module):
    def __init__(self, writes_at_one, change):
        super().__init__()
        self.writes_at_one, self.change, self.record = writes_at_one, change, change(torch.zeros(1, 3)) * 0

    def forward(self, x):
        if (x.shape[0] == 1) != self.writes_at_one:
            return x + self.record
        self.record = self.change(x)
        return x


@pytest.mark.parametrize("change", [lambda x: x.sum(0), lambda x: 5], ids=["each call", "first call"])
@pytest.mark.parametrize("writes_at_one", [False, True])
def test_what_one_trace_leaves_out_another_may_not_read(writes_at_one, change):
    program = fxhlo.export(Recorded(writes_at_one, change), BATCHES[0], dynamic_shapes=BATCH)
    writing, reading = (BATCHES[2], BATCHES[0])[:: 1 if writes_at_one else -1]
    assert_same(program(*writing), writing[0])
    with pytest.raises(fxhlo.InputError, match="depend on record.*another path"):
        program(*reading)


class Counted(nn.Module):
    """Only a path that the example does not take changes what another method reads."""

    def __init__(self):
        super().__init__()
        self.singles, self.last = 0, torch.zeros(3)

    def count(self, x):
        if x.shape[0] == 1:
            self.singles += 1
            return x * self.singles
        return x

    def keep(self, x):
        if x.shape[0] == 1:
            self.last = x[0] * 2
        return x

    def read(self, x):
        return x * self.singles + self.last


def test_a_trace_of_one_method_outdates_the_modules_of_the_others():
    model, (x,), (single,) = Counted(), BATCHES[0], BATCHES[2]
    methods = dict.fromkeys(("count", "keep", "read"), (x,))
    bundle = fxhlo.export_methods(Counted(), methods, dynamic_shapes={"count": BATCH, "keep": BATCH})
    for name, given in [("read", x), ("count", single), ("read", x), ("count", single), ("count", x), ("read", x)]:
        assert_same(bundle[name](given), getattr(model, name)(given))
    bundle["keep"](single)
    with pytest.raises(fxhlo.InputError, match="axis 0 must be 4"):
        bundle["read"](single)
    with pytest.raises(fxhlo.InputError, match="depend on last.*another path"):
        bundle["read"](x)


def test_a_test_of_contiguity_that_a_size_of_1_changes():
    assert_matches_eager(lambda x: x + x.T.is_contiguous(), *BATCHES, dynamic_shapes=BATCH)


class Padded(nn.Module):
    """Its settings are buffers, as in the convolutions of audio codecs."""

    def __init__(self):
        super().__init__()
        self.register_buffer("stride", torch.tensor(3))
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        self.calls += 1
        frames = F.pad(x, (0, -x.shape[-1] % self.stride)).view(len(x), -1, self.stride)
        return torch.stack([frames[..., at] * self.calls for at in range(self.stride)])


def test_whole_numbers_in_buffers_are_traced_as_they_are_and_followed():
    model, x = Padded(), torch.randn(2, 7)
    program = assert_matches_eager(model, (x,), (x + 1,))
    assert "?" not in program.text()
    model.stride.fill_(2), model.calls.fill_(2)
    assert_same(program(x), model(x))


def test_a_cache_whose_keys_are_sizes():
    ramps = {}

    def shifted(x):
        if (key := str(x.shape)) not in ramps:
            ramps[key] = torch.arange(x.numel()).view(x.shape)
        return x + ramps[key]

    with pytest.warns(UserWarning, match="needs the dynamic size batch"):
        assert_matches_eager(shifted, *BATCHES, dynamic_shapes=BATCH)


class FirstCall(nn.Module):
    def __init__(self, remember):
        super().__init__()
        self.remember, self.table, self.entries = remember, None, {}

    def forward(self, x):
        return by_rows(x) * self.remember(self, sum(1 for _ in x))


def a_table_of_the_first_size(model, n):
    model.table = torch.full((3,), 1 / n) if model.table is None else model.table
    return model.table


def an_attribute_of_one_size(model, n):
    if n == 4:
        model.has_seen = True
    return 1 + hasattr(model, "has_seen")


@pytest.mark.filterwarnings("ignore:the model needs the dynamic size")
@pytest.mark.parametrize(
    "remember", [a_table_of_the_first_size, an_attribute_of_one_size, lambda model, n: model.entries.setdefault("n", n)]
)
def test_a_trace_may_not_miss_what_the_first_call_has_set(remember):
    program = assert_matches_eager(FirstCall(remember), BATCHES[0], dynamic_shapes=BATCH)
    with pytest.raises(fxhlo.InputError, match="another path"):
        program(*BATCHES[1])


def test_a_size_from_data_that_is_broadcast():
    def scaled(x, rows, factors):
        return x[rows] * x[factors]

    x, two, one = torch.randn(3), torch.tensor([True, False, True]), torch.tensor([False, True, False])
    assert_matches_eager(scaled, (x, two, two), (x, two, one))
    assert fxhlo.check(scaled, (x, two, one)).ok


def test_a_dict_whose_keys_come_in_another_order():
    a, b = torch.randn(2, 3)
    assert_matches_eager(lambda parts: torch.cat([*parts[0].values()]), ([dict(a=a, b=b)],), ([dict(b=b, a=a)],))
