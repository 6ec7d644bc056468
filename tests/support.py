"""Helpers that the tests share."""

import contextlib
import copy
from unittest import mock

import torch
from torch.utils import _pytree as pytree

import fxhlo
from fxhlo.backends import pjrt
from fxhlo.runtime import padding


@contextlib.contextmanager
def compiling_quickly():
    """Generating machine code is most of a compilation. XLA's passes over the module stay as they are."""
    options = {
        "xla_backend_optimization_level": 0,
        "xla_cpu_use_fusion_emitters": False,
        "xla_cpu_parallel_codegen_split_count": 1,
    }
    with mock.patch.dict(pjrt.EXACT, options):
        yield


def with_hostile_padding(program):
    """A function that calls a bounded program with NaN, True or an index far out of range in the padding."""

    def padded(slot, tensor):
        if slot.padded_shape is None:
            return tensor
        is_inexact = tensor.is_floating_point() or tensor.is_complex()
        fill = torch.nan if is_inexact else True if tensor.dtype == torch.bool else torch.iinfo(tensor.dtype).max
        whole = torch.full(slot.padded_shape, fill, dtype=tensor.dtype)
        whole[tuple(map(slice, tensor.shape))] = tensor.detach()
        return whole

    return mock.patch.object(padding, "padded", padded)(program.__call__)


def cloned(nest):
    return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), nest)


def assert_same(actual, expected, **tolerances):
    """Equal in structure, dtype and shape, and close in value."""
    (ours, our_tree), (theirs, their_tree) = pytree.tree_flatten(actual), pytree.tree_flatten(expected)
    assert our_tree == their_tree
    for index, (a, b) in enumerate(zip(ours, theirs)):
        assert isinstance(a, torch.Tensor) == isinstance(b, torch.Tensor)
        if isinstance(b, torch.Tensor | float):
            torch.testing.assert_close(a, b, equal_nan=True, msg=f"output {index}: {{}}".format, **tolerances)
        else:
            assert (type(a), a) == (type(b), b)


def assert_matches_eager(model, *calls, dynamic_shapes=None, options=None, **tolerances):
    """Import a module or function with the first tuple of arguments, and compare every call, in order, with eager.

    What the calls write to their inputs is compared too. Returns the program.
    """
    program = fxhlo.export(model, cloned(calls[0]), dynamic_shapes=dynamic_shapes, **(options or {}))
    reference = copy.deepcopy(model)
    for args in calls:
        ours, theirs = cloned(args), cloned(args)
        with torch.no_grad():
            expected = reference(*theirs)
        assert_same(program(*ours), expected, **tolerances)
        assert_same(ours, theirs, **tolerances)
    return program


def assert_one_module_serves(model, calls, folder, **options):
    """As `assert_matches_eager`, for the saved program, which cannot trace again. Returns the one that was imported."""
    program, reference = fxhlo.export(model, cloned(calls[0]), **options), copy.deepcopy(model)
    program.save(folder)
    loaded = fxhlo.load(folder)
    for args in calls:
        ours, theirs = cloned(args), cloned(args)
        assert_same((loaded(*ours), ours), (reference(*theirs), theirs))
    return program


def first_trace(program):
    """The same module in a program that refuses the calls for which this one would trace its model again."""
    return program.with_weights({})
