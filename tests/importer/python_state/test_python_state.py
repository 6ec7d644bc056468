"""What a model changes in Python is state, or does not matter, or is refused. The model is left as it was."""

import collections
import contextlib
import copy
import dataclasses
import functools
import inspect
import itertools
import logging
import math
import queue
import random
import types

import numpy as np
import pytest
import torch
from torch import nn

import fxhlo
from support import assert_matches_eager, assert_one_module_serves, assert_same
from training_support import assert_gradients_match, eager_step

STEPS = 0


class Model(nn.Linear):
    def __init__(self, function, **attributes):
        super().__init__(3, 3)
        vars(self).update(copy.deepcopy(attributes), function=function)

    def forward(self, x):
        return self.function(self, super().forward(x)).sum()


def holding(**attributes):
    """Makes a function of `self` and a tensor the body of a model."""
    return lambda function: pytest.param(functools.partial(Model, function, **attributes), id=function.__name__)


def calls(*rows):
    return [(torch.randn(count, 3),) for count in rows or (2, 2, 2, 2)]


def contents(model):
    return repr({name: value for name, value in vars(model).items() if not name.startswith("_")})


@dataclasses.dataclass(slots=True)
class Memory:
    calls: int = 0
    pair: tuple = (torch.zeros(2, 3), torch.ones(2, 3))


@holding(calls=0, temperature=1.0)
def numbers(self, x):
    self.calls += 1
    self.temperature = max(self.temperature / 2, 0.2)
    return x * min(self.calls / 3, 1) / self.temperature


@holding(position=0, rows=torch.zeros(3, 2, 3))
def ring(self, x):
    self.rows[self.position] = x.detach()
    self.position = (self.position + 1) % 3
    return x * self.rows.mean(0)


@holding(memory=Memory(), table={"totals": [torch.ones(2, 3)]})
def helpers(self, x):
    self.memory.calls += 1
    first, second = self.memory.pair
    self.memory.pair = second + x.detach(), first * 2
    self.table["totals"][0] = self.table["totals"][0] + first
    return x * self.table["totals"][0] + self.memory.calls


@holding(count=torch.tensor(0), total=torch.tensor(1))
def tensors_read_as_numbers(self, x):
    scale = self.count.item() + (self.total + 1).item()
    self.count += 1
    self.total = self.total * 2
    return x * scale


CARRIED = [numbers, ring, helpers, tensors_read_as_numbers]


@pytest.mark.parametrize("build", CARRIED)
def test_state_is_carried_over(build):
    model = build()
    before = contents(model)
    assert assert_matches_eager(model, *calls()).signature.state
    assert_gradients_match(model, *calls())
    assert contents(model) == before


@holding(calls=0, losses=[], counts=collections.Counter(), histogram=np.zeros(2), ids=itertools.count())
def records(self, x):
    self.calls += 1
    self.counts["calls"] += 1
    self.histogram[0] += 1
    self.id, self.attention = next(self.ids), (x @ x.T).softmax(-1)
    self.losses.append(x.mean().item())
    if len(self.losses) > 100:
        self.losses.pop(0)
    if self.calls % 50 == 0:
        mean = sum(self.losses) / len(self.losses)
        logging.getLogger(__name__).info("%s", mean)
    return self.attention @ x


@holding(table=None, by_width={}, array=np.zeros(3, np.float32), warned=False)
def caches(self, x):
    if not self.warned:
        self.warned, self.array[:] = True, np.arange(3)
    if self.table is None:
        self.table = torch.tensor([1.0, 2.0, 3.0]).sin()
    return x * self.table * self.by_width.setdefault(3, torch.ones(3).cumsum(0)) + torch.from_numpy(self.array)


@holding(length=0, angles=None)
def growing_cache(self, x):
    if x.shape[0] > self.length:
        self.length, self.angles = x.shape[0], torch.outer(torch.arange(x.shape[0]), torch.tensor([1, 0.1, 0.01]))
    return x * self.angles[: x.shape[0]].cos()


@holding(drops=False)
def discarded_draws(self, x):
    draw = np.random.uniform(0, 1)
    skips = (self.drops and draw < 0.1) or (random.random() < 0.1 and self.drops) or random.uniform(0, 1) < 0.0
    return x if skips else x.sin()


@holding()
def seeded_draws(self, x):
    np.random.seed(1)
    return x * np.random.rand() * random.Random(3).random() * np.random.RandomState(2).rand()


def generators():
    return random.getstate(), repr(np.random.get_state(legacy=False)), np.random.get_state()[1].tobytes()


@pytest.mark.parametrize("build", [records, caches, growing_cache, discarded_draws, seeded_draws])
def test_what_no_later_call_depends_on_is_not_refused(build):
    model, examples = build(), calls(4, 6, 3)
    before = contents(model), generators()
    program = fxhlo.export(model, examples[0], dynamic_shapes=({0: "n"},))
    assert (contents(model), generators()) == before
    assert not program.signature.state
    assert_same([program(*args) for args in examples], [model(*args).detach() for args in examples])


@holding(state=0)
def late_branch(self, x):
    self.state += 1
    return x * 2 if self.state > 2 else x


@holding(state=0)
def cosine_schedule(self, x):
    self.state += 1
    return x * math.cos(self.state)


@holding(state=True)
def flag(self, x):
    self.state, scale = False, 0 if self.state else 1
    return x * scale


@holding(state=None)
def starts_as_none(self, x):
    self.state = x.detach() if self.state is None else (self.state + x.detach()) / 2
    return self.state * x


@holding(state=None)
def noise_drawn_once(self, x):
    self.state = torch.randn(3) if self.state is None else self.state
    return x + self.state


@holding(state=None)
def counter_made_on_demand(self, x):
    self.state = torch.zeros(()) if self.state is None else self.state
    return x * (self.state.add_(1) > 100)


@holding(state=collections.deque(maxlen=9))
def history(self, x):
    self.state.append(x.detach())
    return x + self.state[0] if len(self.state) == 9 else x


@holding(state=set())
def seen(self, x):
    scale, _ = len(self.state), self.state.add("call")
    return x * scale


@holding(state=np.zeros(3, np.float32))
def array(self, x):
    self.state += 1
    return x + torch.from_numpy(self.state)


def ramp(x):
    return torch.arange(x.shape[0]) / x.shape[0]


@holding(state=None)
def table_for_the_longest_call(self, x):
    self.state = ramp(x) if self.state is None or x.shape[0] > self.state.shape[0] else self.state
    return x * self.state[: x.shape[0], None]


@holding(state=None)
def pair_made_on_demand(self, x):
    total, count = (torch.zeros(3), torch.zeros(())) if self.state is None else self.state
    self.state = total + x.detach().sum(0), count + 1
    return x * self.state[0] / self.state[1]


@pytest.mark.parametrize("build", [late_branch, cosine_schedule, flag, pair_made_on_demand])
def test_state_that_python_needs_is_carried_too(build, tmp_path):
    assert_one_module_serves(build(), calls(), tmp_path)


@pytest.mark.parametrize("build", [starts_as_none])
def test_state_that_starts_as_none(build):
    assert_matches_eager(build(), *calls(4, 4, 4))
    assert fxhlo.check(build(), *calls(4), more_inputs=[(*calls(4), None)]).ok


@pytest.mark.parametrize("build", [noise_drawn_once])
def test_noise_is_drawn_once(build):
    noise = fxhlo.export(build(), (zeros := torch.zeros(3),))
    first = noise(zeros)
    assert first.any() and noise(zeros).equal(first)


@pytest.mark.parametrize("build", [counter_made_on_demand])
def test_a_counter_is_made_once(build):
    counter = fxhlo.export(build(), (ones := torch.ones(3),))
    assert sum(bool(counter(ones)) for _ in range(103)) == 3


REFUSED = [history, seen]


def first_line(model):
    return rf"test_python_state\.py:{inspect.getsourcelines(model.function)[1] + 2}\b"


@pytest.mark.parametrize("build", [*REFUSED, array])
def test_other_state_is_refused_by_name_and_line(build):
    model = build()
    before = contents(model)
    with pytest.raises(fxhlo.UnsupportedError, match=rf"changes state \(at \S*{first_line(model)}"):
        fxhlo.export(model, *calls(4), dynamic_shapes=({0: "n"},))
    assert contents(model) == before


@pytest.mark.parametrize("build", [starts_as_none, table_for_the_longest_call])
def test_state_of_a_dynamic_shape_fixes_the_size(build):
    with pytest.warns(UserWarning, match="needs the dynamic size n"):
        program = assert_matches_eager(build(), *calls(4), *calls(4), dynamic_shapes=({0: "n"},))
    with pytest.raises(fxhlo.InputError, match="n == 4"):
        program(*calls(6)[0])


@holding()
def factor(self, x):
    return x * random.random()


@holding()
def rare_branch(self, x):
    return x if np.random.rand() < 0.999 else -x


@holding(generator=np.random.default_rng(0))
def own_generator(self, x):
    return x[:, self.generator.permutation(3)]


@holding()
def unseeded_generator(self, x):
    return x * np.random.RandomState().rand()


@holding(schedule=itertools.count())
def iterator(self, x):
    return x * next(self.schedule)


@pytest.mark.parametrize("export", [fxhlo.export, fxhlo.export_gradients])
@pytest.mark.parametrize("build", [factor, rare_branch, own_generator, unseeded_generator, iterator])
def test_pythons_draws_are_refused(build, export):
    model = build()
    before = contents(model), generators()
    with pytest.raises(fxhlo.UnsupportedError, match=f"results depend on .*{first_line(model)}"):
        export(model, *calls(2))
    assert (contents(model), generators()) == before


def test_a_model_that_seeds_torch_is_refused():
    state = torch.get_rng_state()
    with pytest.raises(fxhlo.UnsupportedError, match="seeds torch's generator"):
        fxhlo.export(lambda x: torch.manual_seed(1) and torch.randn_like(x), (torch.ones(2),))
    assert torch.get_rng_state().equal(state)


def test_variables_of_a_function(monkeypatch, tmp_path):
    monkeypatch.setitem(globals(), "STEPS", 0)
    total = torch.ones(3)

    def step(x):
        global STEPS
        nonlocal total
        STEPS, total = STEPS + 1, total + x
        return total * STEPS

    x = torch.randn(3)
    assert fxhlo.check(step, (x,), more_inputs=[((x,), {})]).ok
    program = fxhlo.export(step, (x,))
    assert set(program.signature.state) == {"STEPS", "total"}
    assert_same(program(x), step(x))
    program.save(tmp_path / "saved")
    assert_same(fxhlo.load(tmp_path / "saved")(x), step(x))


def test_a_table_that_the_first_call_fills():
    def fills(self, x):
        if not self.is_filled:
            self.is_filled, _ = True, self.table.copy_(torch.arange(3.0))
        return x * self.table

    assert_matches_eager(Model(fills, table=torch.zeros(3), is_filled=False), *calls())


def test_a_module_with_a_call_of_its_own_in_inference_mode():
    class Counts(nn.Module):
        calls = unread = 0

        def __call__(self, x, depth=1):
            self.calls, self.unread = self.calls + 1, self.unread + 1
            return super().__call__(self(x, depth - 1) if depth else x)

        def forward(self, x):
            return x * self.calls

    with torch.inference_mode():
        assert_matches_eager(Counts(), *calls())


def test_state_that_only_the_backward_pass_reads():
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, scale):
            ctx.scale = scale
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return -ctx.scale * gradient, None

    def reversing(self, x):
        self.calls += 1
        return Reverse.apply(x, self.calls / 10)

    assert_gradients_match(Model(reversing, calls=0), *calls())


def test_a_cache_of_a_weight_is_state_where_that_is_trained():
    def cached(self, x):
        self.exponential = self.weight.detach().exp() if self.exponential is None else self.exponential
        return x @ self.exponential

    model = Model(cached, exponential=None)
    assert_matches_eager(model, *calls())
    step = fxhlo.export_training_step(model, optimizer := torch.optim.SGD(model.parameters(), 0.1), *calls(2))
    for args in calls():
        assert_same(step(*args), eager_step(model, optimizer, *args))


@pytest.mark.parametrize("export", [fxhlo.export, fxhlo.export_gradients])
def test_a_failed_import_leaves_nothing_behind(export):
    steps, kept = functools.lru_cache(torch.arange), torch.zeros(2, 3)

    def fails(self, x):
        self.notes.last = x * steps(3)
        self.log.append(kept.copy_(x))
        raise ValueError("no")

    model = Model(fails, notes=types.SimpleNamespace(), log=[])
    log = model.log
    with pytest.raises(fxhlo.UnsupportedError, match="ValueError: no"):
        export(model, *calls(2))
    assert model.log is log and not log and not vars(model.notes)
    assert type(steps(3)) is torch.Tensor and not kept.requires_grad and not kept.any()


def test_a_model_that_changes_nothing_is_traced_once(capsys):
    fxhlo.export(
        nn.Sequential(Model(lambda self, x: print("traced") or self.layer(x)[0], layer=nn.GRU(3, 3))), *calls(2)
    )
    assert capsys.readouterr().out == "traced\n"


def test_a_change_to_a_container_among_the_arguments_is_refused_unless_it_is_returned():
    def remember(x, cache):
        cache["total"] = cache["total"] + x
        return cache["total"] * 2

    args = torch.ones(2), {"total": torch.ones(2)}
    with pytest.raises(fxhlo.UnsupportedError, match="item 'total' of a dict among its arguments"):
        fxhlo.export(remember, args)
    with pytest.raises(fxhlo.UnsupportedError, match="item 1 of a list among its arguments"):
        fxhlo.export(lambda x, keys: keys.append(x) or x * 2, (torch.ones(2), [torch.ones(2)]))
    assert fxhlo.export(lambda x, cache: (remember(x, cache), cache), args)(*args)[1]["total"].tolist() == [2, 2]


def test_a_counter_in_a_gradient_hook_is_state():
    model, seen = Model(lambda self, x: x), {"calls": 0}

    def scaled(gradient):
        seen["calls"] += 1
        return gradient * seen["calls"]

    model.bias.register_hook(scaled)
    program = fxhlo.export_gradients(model, (x := torch.ones(1, 3),))
    assert seen == {"calls": 0}
    assert [program(x)[1]["bias"][0].item() for _ in range(3)] == [1, 2, 3]


def test_a_scheduler_a_queue_a_tensors_attribute_and_a_global_hook_are_left_as_they_were():
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=1.0)
    optimizer.step()
    schedule, waiting, note, log = (
        torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5),
        queue.Queue(),
        torch.ones(1),
        [],
    )

    def keeping(self, x):
        waiting.put(x)
        note.latest = x
        return x

    def decaying(x):
        schedule.step()
        return x * schedule.get_last_lr()[0]

    with nn.modules.module.register_module_forward_hook(lambda module, inputs, output: log.append(output)):
        fxhlo.export(Model(keeping), calls()[0])
    with contextlib.suppress(fxhlo.UnsupportedError):
        program = fxhlo.export(decaying, (torch.ones(1),))
        assert [program(torch.ones(1)).item() for _ in range(3)] == [0.5, 0.25, 0.125]
    assert (optimizer.param_groups[0]["lr"], waiting.empty(), vars(note), log) == (1, True, {}, [])
