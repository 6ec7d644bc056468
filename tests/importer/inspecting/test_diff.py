"""Modules are compared by structure."""

import random

import pytest
import torch
from torch import nn

import fxhlo
from fxhlo.inspecting import diff
from fxhlo.inspecting.listing import Listing
from fxhlo.transforms import modules, serializing

KIND = "tensor<2xf32>"


def listing(model, *args, **options):
    return Listing.of(fxhlo.export(model, args, **options)._runtime.lowered)


def lines(old, new):
    return [f"{change.sign} {change.text}" for change in diff.changes(old, new)]


def random_ops(rng, count):
    """Of so few kinds that many are alike. Each is a name and the numbers of its operands; 0 and 1 are arguments."""
    kinds = [("sine", 1), ("add", 2), ("subtract", 2), ("constant dense<1.0>", 0)]
    chosen = [rng.choice(kinds) for _ in range(count)]
    return [(name, [rng.randrange(at) for _ in range(arity)]) for at, (name, arity) in enumerate(chosen, 2)]


def written(ops, rng):
    """In a random order that is valid, under random names. All are returned or read, so none is dead."""
    names, done, body = rng.sample(range(10**6), len(ops) + 2), {0, 1}, []
    while ready := [at for at, (_, xs) in enumerate(ops, 2) if at not in done and done.issuperset(xs)]:
        done.add(at := rng.choice(ready))
        name, operands = ops[at - 2]
        body.append(f"%v{names[at]} = stablehlo.{name} {', '.join(f'%v{names[x]}' for x in operands)} : {KIND}")
    ends = [f"%v{names[at]}" for at in unread(ops)]
    kinds = ", ".join([KIND] * len(ends))
    head = f"func.func @main(%v{names[0]}: {KIND}, %v{names[1]}: {KIND}) -> ({kinds}) {{"
    return Listing(modules.parse("\n".join([head, *body, f"return {', '.join(ends)} : {kinds}", "}"])))


def unread(ops):
    return [at for at in range(2, len(ops) + 2) if not any(at in operands for _, operands in ops)]


def canonical(ops):
    numbers, found = {0: 0, 1: 1}, []

    def visit(at):
        if at not in numbers:
            found.append((ops[at - 2][0], [*map(visit, ops[at - 2][1])]))
            numbers[at] = len(found) + 1
        return numbers[at]

    return [*map(visit, unread(ops))], found


@pytest.mark.parametrize("seed", range(4))
def test_alike_exactly_when_the_graphs_are_the_same(seed):
    rng = random.Random(seed)
    for _ in range(15):
        ops = random_ops(rng, rng.randrange(1, 25))
        assert not diff.changes(written(ops, rng), written(ops, rng))
        name, operands = ops[at := rng.randrange(len(ops))]
        rewired = [*ops[:at], (name, [rng.choice([x, rng.randrange(at + 2)]) for x in operands]), *ops[at + 1 :]]
        assert bool(diff.changes(written(ops, rng), written(rewired, rng))) == (canonical(ops) != canonical(rewired))


def stack(*activations):
    return nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), each()) for each in activations))


def test_each_of_several_changes_among_equal_layers_is_found_in_its_place():
    x = torch.ones(2, 4)
    old = listing(stack(*[nn.Identity] * 6), x)
    new = listing(stack(nn.Identity, nn.Tanh, nn.Identity, nn.Identity, nn.Tanh, nn.Identity), x)
    assert [(each.sign, each.site.module, each.site.op) for each in diff.changes(old, new)] == [
        ("+", "1.1", "aten.tanh.default"),
        ("+", "4.1", "aten.tanh.default"),
    ]
    assert [(each.sign, each.site.module) for each in diff.changes(new, old)] == [("-", "1.1"), ("-", "4.1")]


def test_a_new_layer_shows_only_its_own_ops_and_weights():
    x = torch.ones(2, 4)
    found = diff.changes(listing(stack(*[nn.Tanh] * 3), x), listing(stack(*[nn.Tanh] * 4), x))
    assert {(each.sign, each.site.module[0]) for each in found} == {("+", "3")}


def branch(then):
    return lambda x, y: torch.cond(x.sum() > 0, then, lambda x: x * 2, [y])


@pytest.mark.parametrize(
    "old, new, expected",
    [
        (lambda x, y: x - y, lambda x, y: y - x, ["subtract %arg0, %arg1", "subtract %arg1, %arg0"]),
        (lambda x, y: x * 2 + y, lambda x, y: x * 3 + y, ["dense<2.0", "dense<3.0"]),
        (lambda x, y: x > y, lambda x, y: x < y, ["GT", "LT"]),
        (lambda x, y: x - y.sin(), lambda x, y: y.cos() - x, ["sine", "cosine", "subtract", "subtract"]),
        (lambda x, y: (x, y), lambda x, y: (y, x), ["result"] * 4),
        (lambda x, y: x + y, lambda y, x: x + y, ["argument"] * 2),
        (branch(lambda x: x.sin()), branch(lambda x: x.sin().tanh()), ["tanh"]),
    ],
)
def test_every_kind_of_change_shows(old, new, expected):
    args = torch.ones(2), torch.ones(2)
    found = lines(listing(old, *args), listing(new, *args))
    assert len(found) == len(expected) and all(word in line for word, line in zip(expected, found)), found


def test_text_and_bytecode_of_one_module_are_alike():
    model = nn.Sequential(nn.Conv2d(2, 2, 3, padding=1), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(8, 3), nn.Softmax(1))
    program = fxhlo.export(lambda x, at: model(x)[at].sort()[0], (torch.ones(2, 2, 4, 4), torch.tensor([1])))
    for other in (modules.parse(program.text(locations=True)), serializing.from_portable(program.bytecode())):
        assert lines(Listing.of(program._runtime.lowered), Listing(other)) == []
