"""Imports one module in one mode, and compares several calls with eager."""

import warnings

import torch
from torch import nn
from torch.utils import _pytree as pytree

import fxhlo
from support import assert_same, cloned, first_trace
from training_support import eager_gradients

MODES = {"static": (4, 4, 4), "dynamic": (4, 3, 1), "gradients": (4, 4)}  # the batch size of each call


class Scalar(nn.Module):
    """A loss of all the outputs, with a parameter in front of each input, so that every module has gradients."""

    def __init__(self, model):
        super().__init__()
        self.model, self.shift = model, nn.Parameter(torch.zeros(()))

    def forward(self, first, *others):
        outputs = self.model(first + self.shift if first.is_floating_point() else first, *others)
        floats = [x for x in pytree.tree_leaves(outputs) if torch.is_tensor(x) and x.is_floating_point()]
        return sum((x.float().sin().sum() for x in floats), self.shift * 1)


def _built(case, mode):
    torch.manual_seed(0)
    return Scalar(case.build()).train() if mode == "gradients" else case.build().eval()


def _batch_axes(case):
    def axes(a, b):
        differing = [axis for axis in range(a.dim()) if a.shape[axis] != b.shape[axis]] if torch.is_tensor(a) else []
        return dict.fromkeys(differing, "batch") or None

    return pytree.tree_map(axes, case.inputs(4), case.inputs(3))


def _eager(model, args, mode):
    if mode == "gradients":
        return eager_gradients(model, args)
    return pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, model(*args))


def _types(nest):
    return pytree.tree_map_only(torch.Tensor, lambda x: (x.shape, x.dtype, bool(x.isfinite().all())), nest)


def trial(case, mode):
    """Raises if the module fails. Otherwise "exact", or "random" where only shapes and dtypes can be compared.

    "retraced" says that the results are eager's, but that the first module did not hold for every call.
    """
    with warnings.catch_warnings(action="ignore"):
        model, reference = _built(case, mode), _built(case, mode)
        calls = [case.inputs(n) for n in MODES[mode]]
        export = fxhlo.export_gradients if mode == "gradients" else fxhlo.export
        program = export(model, cloned(calls[0]), dynamic_shapes=_batch_axes(case) if mode == "dynamic" else None)
        outcome = "exact"
        for index, args in enumerate(calls):
            state = torch.get_rng_state()
            try:
                expected = _eager(reference, cloned(args), mode)
            except (RuntimeError, ValueError, IndexError, TypeError):
                if MODES[mode][index] == 1:  # as after a bare `squeeze()`
                    break
                raise
            is_random = not torch.equal(state, torch.get_rng_state())
            found = program(*cloned(args))
            if mode == "gradients":  # a parameter that this call's path leaves out gets zeros
                unused = {name: torch.zeros_like(x) for name, x in found[1].items()}
                expected = expected[0], unused | expected[1]
            if is_random:
                assert _types(found) == _types(expected)
                outcome = "random"
            else:
                assert_same(found, expected, rtol=1e-3, atol=1e-4)
        try:
            single = first_trace(program)
            for args in calls[1 : index + (MODES[mode][index] != 1)]:
                single(*cloned(args))
        except fxhlo.InputError:
            return "retraced"
        return outcome


def verdict(case, mode):
    """What `check` says of one call, with every node examined."""
    with warnings.catch_warnings(action="ignore"):
        model, shapes = _built(case, mode), _batch_axes(case) if mode == "dynamic" else None
        return fxhlo.check(model, case.inputs(4), dynamic_shapes=shapes, gradients=mode == "gradients", every_node=True)
