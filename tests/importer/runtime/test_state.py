"""Buffers that carry over between calls, and writes to the caller's tensors."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import fxhlo
from support import assert_matches_eager, assert_same


class Log(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.zeros(4, 16))
        self.register_buffer("next", torch.tensor([0]), persistent=False)

    def forward(self, x):
        before = self.rows.sum(0)
        self.rows.index_copy_(0, self.next % 4, x.mean(0, keepdim=True))
        with torch.no_grad():
            self.next += 1
        return before, self.rows


def test_state_carries_over_without_touching_the_model():
    model = Log()
    calls = [(torch.randn(n, 16),) for n in (2, 3, 2, 5, 3)]
    program = assert_matches_eager(model, *calls, dynamic_shapes=({0: "n"},))
    assert not model.rows.any() and model.next == 0
    assert program.weights["next"] == 5
    assert [(slot.role, slot.replaces) for slot in program.signature.results[2:]] == [
        ("update", "rows"),
        ("update", "next"),
    ]
    program.reset()
    assert_same(program(*calls[0]), Log()(*calls[0]))


def test_state_is_updated_in_place_and_earlier_results_stay():
    program, x = fxhlo.export(Log(), (torch.ones(2, 16),)), torch.ones(2, 16)
    rows, snapshot = program(x)[1], program.weights["rows"]

    def address():
        return program._runtime.store.arrays(program.signature.state)[0].unsafe_buffer_pointer()

    before = address()
    program(x)
    assert address() == before
    assert rows.sum() == snapshot.sum() == 16


def test_state_is_taken_at_import():
    model, x = Log(), torch.ones(2, 16)
    program = fxhlo.export(model, (x,))
    expected = copy.deepcopy(model(x))
    assert_same(program(x), expected)


def test_a_failed_call_and_a_look_at_the_arguments_leave_the_state():
    program, x = fxhlo.export(Log(), (torch.ones(2, 16),)), torch.ones(2, 16)
    program(x)
    with pytest.raises(fxhlo.InputError):
        program(torch.ones(3, 16))
    assert program.arguments(x)[1].tolist() == [1]
    assert program(x)[1].sum() == 32


def test_threads_lose_no_update():
    program = fxhlo.export(Log(), (torch.ones(2, 16),))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(program, [torch.ones(2, 16)] * 40))
    assert program.weights["next"] == 40


def test_a_buffer_that_is_assigned_anew():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(2))

        def forward(self, x):
            self.total = self.total + x
            return self.total * 2

    assert_matches_eager(Counter(), *[(torch.randn(2),)] * 3)


@pytest.mark.parametrize(
    "norm",
    [nn.BatchNorm1d(3), nn.BatchNorm1d(3, affine=False, momentum=0.3), nn.InstanceNorm1d(3, track_running_stats=True)],
    ids=["batch", "plain", "instance"],
)
def test_norms_in_training_update_their_statistics(norm):
    calls = [(torch.randn(n, 3, 5) + 2,) for n in (4, 2, 6)]
    program = assert_matches_eager(norm, *calls, dynamic_shapes=({0: "batch"},))
    for (x,) in calls:
        norm(x)
    assert_same(dict(program.weights), dict(norm.state_dict()))


def test_writes_reach_a_caller_who_passes_a_view():
    def model(x, y):
        x.t()[1].mul_(y)
        return x.sum()

    ours, y = torch.randn(6, 4), torch.randn(3)
    theirs = ours.clone()
    program = fxhlo.export(model, (torch.ones(3, 2), y))
    assert_same(program(ours[::2, 1:3], y), model(theirs[::2, 1:3], y))
    assert_same(ours, theirs)
    with pytest.raises(fxhlo.InputError, match="x: the program writes to it, so it cannot share memory with y"):
        program(ours[:3, :2], ours[0, :3])


def test_writing_to_memory_that_two_buffers_share_is_refused():
    model = Log()
    model.register_buffer("first_row", model.rows[0])
    with pytest.raises(fxhlo.UnsupportedError, match="rows, which shares memory with first_row"):
        fxhlo.export(model, (torch.ones(2, 16),))


def test_tracing_does_not_write_to_a_tensor_that_is_no_buffer():
    count = torch.zeros(())
    program = fxhlo.export(lambda x: x + count.add_(1), (torch.zeros(()),))
    assert [program(torch.zeros(())).item() for _ in range(2)] == [1, 2]
    assert count == 0


class Assigns(nn.Module):
    def __init__(self, hold, combine=torch.add):
        super().__init__()
        self.combine = combine
        for name, tensor in dict(total=torch.ones(2), previous=torch.zeros(2), seen=torch.zeros(5)).items():
            hold(self, name, tensor)
        hold(self, "table", torch.arange(2.0))

    def forward(self, x):
        earlier, self.table = self.total, self.table.to(x.device)
        self.total, self.previous, self.seen = self.combine(self.previous, x), self.total, x
        return earlier, self.total[:2] * self.table


@pytest.mark.parametrize("hold", [setattr, nn.Module.register_buffer])
@pytest.mark.parametrize("wrap", [lambda model: model, nn.Sequential], ids=["outermost", "inner"])
def test_an_assignment_carries_over(hold, wrap):
    inner = Assigns(hold)
    program = assert_matches_eager(wrap(inner), *[(torch.randn(2),) for _ in range(4)])
    assert {"total", "previous"} <= {name.removeprefix("0.") for name in program.signature.state}
    assert inner.total.tolist() == [1, 1] and len(list(inner.buffers())) == (0 if hold is setattr else 4)
    with pytest.raises(fxhlo.UnsupportedError, match="total and assigns it a tensor that cannot take its place"):
        fxhlo.export(wrap(Assigns(hold, lambda *both: torch.cat(both))), (torch.ones(2),))


class Delays(nn.Linear):
    def __init__(self, **held):
        super().__init__(2, 2)
        vars(self).update(held)

    def forward(self, x):
        y = super().forward(x)
        loss = (y * self.old).sum()
        self.old, self.new = self.new, y.detach()
        return loss


def test_state_passes_from_one_attribute_to_another():
    model, calls = Delays(old=torch.ones(2), new=torch.zeros(2)), [(x,) for x in torch.randn(4, 2)]
    plain, training = fxhlo.export(model, calls[0]), fxhlo.export_gradients(model, calls[0])
    for call in calls:
        assert_same((plain(*call), training(*call)[0]), (model(*call).detach(),) * 2)


@pytest.mark.parametrize("export", [fxhlo.export, fxhlo.export_gradients])
def test_an_assignment_does_not_reach_a_tensor_in_the_same_memory(export):
    memory = torch.ones(2)
    with pytest.raises(fxhlo.UnsupportedError, match="reads old and assigns"):
        export(Delays(old=memory[:], new=torch.zeros(2), other=memory[:]), (torch.ones(2),))


@pytest.mark.parametrize("written", ["read", "unread"])
def test_state_in_a_list(written):
    class Lists(nn.Linear):
        def forward(self, x):
            y = super().forward(x) * self.held["read"][0]
            self.held[self.written][0] = y.detach()
            return y.sum()

    model, x = Lists(2, 2), torch.ones(2)
    model.held, model.written = {"read": [torch.ones(2)], "unread": [torch.ones(2)]}, written
    program = assert_matches_eager(model, (x,), (x,))
    assert list(program.signature.state) == ["held.read.0"] * (written == "read")
    training = fxhlo.export_gradients(model, (x,))
    for _ in range(3):
        assert_same(training(x)[0], model(x).detach())


def test_an_input_with_the_name_of_a_buffer():
    class Reads(Log):
        def forward(self, rows):
            return self.rows.add_(1)[rows, 0]

    program = fxhlo.export(Reads(), (torch.tensor([0]),), checks=True)
    with pytest.raises(fxhlo.InputError, match="out of range"):
        program(torch.tensor([9]))
    assert program(torch.tensor([3])).tolist() == [1]
