"""Checks a model on faulty back ends, and tells what became of each fault."""

import copy
import itertools
from dataclasses import replace
from typing import NamedTuple

import torch
from torch.utils import _pytree as pytree

import fxhlo
from fxhlo.checking.compare import distance
from shrunk_models import ARCHITECTURES, shrunk

from .mutants import mutants

# In training mode, its norms have statistics to update.
MODELS = [*ARCHITECTURES, "resnet in training"]
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
MOST_OPS = 4  # of the model's own that a fault may name, for it to count as located


class Outcome(NamedTuple):
    mutant: str
    kind: str
    matters: bool  # it moves a result by more than ten times eager's own rounding
    fails: bool
    is_located: bool
    modules: int


def build(name, dtype):
    torch.manual_seed(0)
    model, make_inputs = shrunk(name.split()[0])
    model.train(name.endswith("training"))
    with torch.no_grad():  # as they are initialised, biases are 0 and attention is uniform
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return cast(model, make_inputs(2, 5), dtype)


def cast(model, kwargs, dtype):
    return model.to(dtype), {name: x.to(dtype) if x.is_floating_point() else x for name, x in kwargs.items()}


def results(function, kwargs, weights, state):
    with torch.no_grad():
        return [*pytree.tree_leaves(function(**kwargs)), *(weights()[name] for name in state)]


def in_eager(model, kwargs, state):
    return results(model, kwargs, model.state_dict, state)


def ops_named(fault):
    """A norm in training mode is one op of the model, and many nodes."""
    return len({(node.module, node.source, node.op) for node in fault.nodes[: fault.together]})


def outcomes(name, dtype, count, seed=0, cache=None):
    model, kwargs = build(name, dtype)
    program = fxhlo.export(model, (), kwargs, checks=False)
    state = list(program.signature.state)
    expected = in_eager(copy.deepcopy(model), kwargs, state)
    wide, wide_kwargs = cast(copy.deepcopy(model), kwargs, torch.float64)
    wide.set_experts_implementation("eager")  # the grouped product has no float64 kernel
    exact = in_eager(wide, wide_kwargs, state)
    module = program._runtime.lowered.template

    def run_on(backend):
        twin = fxhlo.Program(program._runtime.derived(backend=fxhlo.backends.find(backend)))
        return results(twin, kwargs, lambda: twin.weights, state)

    right = run_on("cpu")
    for mutant in itertools.islice(mutants(module, state, f"{name} {dtype} {seed}"), count):
        mutant, seen = replace(mutant, cache=cache), set()

        def backend(artifact, arrays, mutant=mutant, seen=seen):
            seen.add(artifact)
            return mutant(artifact, arrays)

        sides = zip(run_on(mutant), right, expected, exact)
        matters = any(distance(moved, x).error > 10 * distance(wide, eagers).error for moved, x, eagers, wide in sides)
        report = fxhlo.check(model, (), kwargs, backend=backend)
        hit = mutant.nodes_hit(module)
        is_located = any(
            hit & {node.node for node in fault.nodes} and ops_named(fault) <= MOST_OPS for fault in report.faults
        )
        yield Outcome(str(mutant), mutant.kind, matters, not report.ok, is_located, len(seen))
