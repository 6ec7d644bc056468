"""A call raises where eager raises for its data."""

from pathlib import Path

import jax
import pytest
import torch
from jax.sharding import PartitionSpec
from torch._higher_order_ops import scan, while_loop

import fxhlo
from faults import source_of
from fxhlo import backends
from support import assert_matches_eager

CHECKS = {"checks": True}
by_default_too = pytest.mark.parametrize("options", [{}, CHECKS], ids=["default", "status"])


class Risky(torch.nn.Module):
    def forward(self, x, index, divisor, count, flag):
        picked = x[index]
        shares = torch.arange(2) // divisor
        torch._check(count.item() < 10)
        torch._assert_async(flag, 'the "flag" is down')
        return picked, shares


GOOD = dict(index=[0, -3], divisor=[1, 2], count=3, flag=True)


def risky_arguments(**changes):
    return torch.arange(3.0), *map(torch.tensor, (GOOD | changes).values())


@by_default_too
def test_each_kind_of_failure_names_its_op_and_line(options):
    program = assert_matches_eager(Risky(), risky_arguments(), options=options)
    for changes, message, code in [
        (dict(index=[0, 3]), "aten.index.Tensor: an index is out of range", "x[index]"),
        (dict(index=[-4, 0]), "aten.index.Tensor: an index is out of range", "x[index]"),
        (dict(divisor=[1, 0]), "aten.floor_divide.default: integer division by zero", "// divisor"),
        (dict(count=10), "aten._assert_scalar.default", "count.item()"),
        (dict(flag=False), 'aten._assert_async.msg: the "flag" is down', "_assert_async"),
        (dict(index=[0, 3], flag=False), "aten.index.Tensor", "x[index]"),  # the first one, as in eager
    ]:
        with pytest.raises((IndexError, RuntimeError)):
            Risky()(*risky_arguments(**changes))
        with pytest.raises(fxhlo.InputError) as raised:
            program(*risky_arguments(**changes))
        assert str(raised.value).startswith(message)
        assert f"at {Path(source_of(Risky.forward, code)).name}\n" in str(raised.value)


def test_the_status_is_the_last_result_and_only_on_request():
    program = fxhlo.export(Risky(), risky_arguments(), checks=True)
    assert (program.signature.results[-1].role, program.signature.results[-1].dtype) == ("status", torch.int32)
    for changes, status in [({}, 0), (dict(index=[5, 0]), 1), (dict(divisor=[0, 1]), 2)]:
        assert backends.run(program.bytecode(), program.arguments(*risky_arguments(**changes)))[-1] == status
    assert "status" not in fxhlo.export(Risky(), risky_arguments()).text()


@by_default_too
def test_a_branch_is_checked_only_if_it_is_taken(options):
    def model(x, index, use):
        return torch.cond(use, lambda: x[index], lambda: x[:1].clone())

    x, beyond = torch.arange(3.0), torch.tensor([7])
    calls = [(x, torch.tensor([1]), torch.tensor(True)), (x, beyond, torch.tensor(False))]
    program = assert_matches_eager(model, *calls, options=options)
    with pytest.raises(fxhlo.InputError, match="out of range"):
        program(x, beyond, torch.tensor(True))


@by_default_too
def test_a_loop_stops_at_a_failure_in_its_body_or_its_condition(options):
    def model(table, step):
        """Without checks, the index is clamped and this loop may never end."""
        return while_loop(lambda at: table[at].sum() > 0, lambda at: (at + 6 // step,), (torch.zeros(1).long(),))

    table = torch.tensor([1, 1, 0, 1])
    program = assert_matches_eager(model, (table, torch.tensor(6)), (table, torch.tensor(3)), options=options)
    with pytest.raises(fxhlo.InputError, match="out of range"):
        program(table, torch.tensor(2))
    with pytest.raises(fxhlo.InputError, match="division by zero"):
        program(table, torch.tensor(0))


@by_default_too
def test_a_failure_in_one_iteration_of_a_dynamic_scan_is_kept(options):
    def model(divisors):
        return scan(lambda total, each: (total + 12 // each, total.clone()), torch.tensor(0), divisors)

    shapes = ({0: "length"},)
    program = assert_matches_eager(model, (torch.tensor([1, 2, 3]),), dynamic_shapes=shapes, options=options)
    with pytest.raises(fxhlo.InputError, match="division by zero"):
        program(torch.tensor([1, 0, 3, 4]))


@by_default_too
def test_a_failed_call_leaves_state_and_inputs_as_they_were(options):
    class Tally(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("seen", torch.zeros(3))

        def forward(self, index, log):
            log.add_(1)
            self.seen.add_(1)
            return self.seen[index]

    log = torch.zeros(2)
    program = fxhlo.export(Tally(), (torch.tensor([0]), log), **options)
    program(torch.tensor([0]), log)
    with pytest.raises(fxhlo.InputError):
        program(torch.tensor([3]), log)
    assert (program.weights["seen"].tolist(), log.tolist()) == ([1, 1, 1], [1, 1])
    assert program(torch.tensor([2]), log).tolist() == [2]


class Tokens(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(10, 2)

    def forward(self, ids, shifted):
        return self.table(ids.view(-1, 1).long()), self.table(shifted - 10)


def test_token_ids_are_checked_without_the_option():
    def arguments(*ids):
        return torch.tensor(ids, dtype=torch.int32), torch.tensor([10, 19])

    calls = arguments(0, 9), arguments(), arguments(1, 2, 3)
    program = assert_matches_eager(Tokens(), *calls, dynamic_shapes=({0: "length"}, None))
    for bad in (10, -1):
        with pytest.raises(
            fxhlo.InputError, match="embedding.default: an index is out of range for an axis of size 10"
        ):
            program(*arguments(3, bad))


def test_a_composite_keeps_its_results_and_is_still_checked():
    options = CHECKS | {"composites": [torch.ops.aten.index_select]}
    x = torch.arange(3.0)
    program = assert_matches_eager(lambda x, index: x.index_select(0, index), (x, torch.tensor([2])), options=options)
    assert "(tensor<3xf32>, tensor<1xi64>) -> tensor<1xf32>" in program.text()
    assert program.op_counts()["stablehlo.gather"] == 1
    with pytest.raises(fxhlo.InputError, match="out of range"):
        program(x, torch.tensor([3]))


def test_messages_name_sizes_as_the_user_does():
    x, index = torch.ones(5), torch.tensor([4])
    program = fxhlo.export(lambda x, i: x[i] + x[3], (x, index), dynamic_shapes=({0: "rows"}, None), checks=True)
    with pytest.raises(fxhlo.InputError, match="out of range for an axis of size rows"):
        program(x[:4], index)


class Router(torch.nn.Module):
    """One index is an input, and with `late` it comes out of a product, as a routed token's does."""

    def __init__(self, late):
        super().__init__()
        self.late, self.table = late, torch.nn.Embedding(4, 2)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, at):
        self.calls += 1
        return self.table((at.float()[:, None] @ torch.ones(1)).long() if self.late else at + 0).sum()


FINE, BEYOND = torch.tensor([0, 3]), torch.tensor([1, 4])


def saved(program, folder):
    program.save(folder)
    return fxhlo.load(folder)


ROUTES = {
    "call": lambda program, folder: program,
    "loaded": saved,
    "specialized": lambda program, folder: saved(program.specialize(n=2), folder),
    "rebound": lambda program, folder: program.with_weights({}),
    "sharded": lambda program, folder: program.shard(
        jax.make_mesh((2,), ("d",), devices=jax.devices("cpu")), {"at": PartitionSpec("d")}
    ),
}


def router(late, **options):
    model = Router(late)
    return model, fxhlo.export(model, (FINE,), dynamic_shapes=({0: "n"},), **options)


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("route", ROUTES)
def test_every_route_raises_and_keeps_the_state(route, late, tmp_path):
    model, program = router(late)
    program = ROUTES[route](program, tmp_path)
    assert program(FINE) == model(FINE)
    with pytest.raises(fxhlo.InputError, match="out of range"):
        program(BEYOND)
    assert program(FINE) == model(FINE)
    assert program.weights["calls"] == 2


@pytest.mark.parametrize("late", [False, True])
def test_a_jax_function_raises_under_transformations_too(late):
    model, program = router(late)
    weights, function = program.to_jax()
    with pytest.raises(fxhlo.InputError, match="out of range"):
        function(weights, BEYOND.numpy())
    batched = jax.jit(jax.vmap(function, (None, 0)))
    assert batched(weights, torch.stack([FINE, FINE]).numpy())[0].tolist() == [model(FINE).item()] * 2
    for each, bad in ((jax.jit(function), BEYOND), (batched, torch.stack([FINE, BEYOND]))):
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="out of range"):
            jax.block_until_ready(each(weights, bad.numpy()))
    assert "callback" not in jax.export.export(jax.jit(function))(weights, FINE.numpy()).mlir_module()


def test_a_training_step_and_a_compiled_model_raise():
    model = Router(late=False)
    step = fxhlo.export_training_step(model, torch.optim.SGD(model.parameters(), lr=1), (FINE,))
    for function in (step, torch.compile(model.table, backend="fxhlo")):
        with pytest.raises(fxhlo.InputError, match="out of range"):
            function(BEYOND)
    assert step.weights["table.weight"].equal(model.table.weight)


@pytest.mark.parametrize("late", [False, True])
def test_the_default_module_is_the_unchecked_one(late):
    (_, checked), (_, unchecked) = router(late), router(late, checks=False)
    assert (checked.text(), checked.signature) == (unchecked.text(), unchecked.signature)
    assert unchecked(BEYOND).shape == ()


@by_default_too
@pytest.mark.parametrize("backend", ["interpreter", "iree"])
def test_a_division_by_zero_does_not_reach_a_back_end_that_would_trap(backend, options):
    pytest.importorskip("iree.compiler" if backend == "iree" else "jax")
    program = fxhlo.export(lambda n: 7 // n, (torch.tensor([2]),), backend=backend, **options)
    assert program(torch.tensor([3])).tolist() == [2]
    with pytest.raises(fxhlo.InputError, match="division by zero"):
        program(torch.tensor([0]))


def test_a_lowering_of_the_users_decides_which_ids_are_valid():
    table = torch.nn.Embedding(4, 2)
    hashed = {torch.ops.aten.embedding: lambda weight, ids, *_: weight[ids % 4]}
    assert fxhlo.export(table, (FINE,), decompositions=hashed)(BEYOND).equal(table(BEYOND % 4))
