"""Modules that are written op by op, for testing what edits modules."""

import math

import jax
import numpy as np
import torch

from fxhlo import backends
from fxhlo.transforms import modules, serializing
from fxhlo_maps import hlo
from fxhlo_maps.hlo import TensorType
from fxhlo_maps.hlo.builder import Builder
from fxhlo_maps.hlo.channels import pointwise
from support import compiling_quickly

YOUNG = """constant iota convert add subtract multiply divide maximum exponential log sqrt compare select and or
    broadcast_in_dim reshape transpose slice concatenate reduce dot_general""".split()
_ARITY = dict.fromkeys(
    """add subtract multiply divide remainder power atan2 maximum minimum and or xor compare complex shift_left
    shift_right_logical shift_right_arithmetic""".split(),
    2,
) | {"clamp": 3, "select": 3}


def built(function, *arrays):
    """From a function of `Value`s that gives a list of them."""
    with Builder().active() as builder:
        arguments = [builder.argument(TensorType(x.shape, hlo.from_numpy(x).dtype)) for x in arrays]
        return builder.finish([(x, {}) for x in arguments], [(x, {}) for x in function(*arguments)])


def from_jax(function, *arrays):
    """For a platform on which JAX calls no library."""
    with jax.enable_x64(True):
        traced = jax.jit(function, keep_unused=True).trace(*arrays)
        return modules.parse(traced.lower(lowering_platforms=("tpu",)).as_text())


def run(module, *arrays):
    with compiling_quickly():
        return backends.run(serializing.portable(module), arrays)


def used(module_or_program):
    counts = getattr(module_or_program, "op_counts", lambda: modules.op_counts(module_or_program))()
    return {name.removeprefix("stablehlo.") for name in counts}


def elementwise(name, x, y, z):
    """That op, on as many of these as it takes."""
    operands = [z == x, x, y] if name == "select" else [x, y, z][: _ARITY.get(name, 1)]
    dtype = torch.bool if name in ("compare", "is_finite") else x.dtype
    dtype = dtype.to_real() if name in ("abs", "real", "imag") else dtype.to_complex() if name == "complex" else dtype
    direction = "NE" if x.dtype.is_complex else "LE"
    settings = {"comparison_direction": f"#stablehlo<comparison_direction {direction}>"} if name == "compare" else {}
    return pointwise(name, operands, dtype, **settings), operands


def edge_values(dtype):
    """Three vectors. The first two hold every pair of awkward values, and then random ones of all sizes."""
    random, dtype = np.random.default_rng(0), np.dtype(dtype)
    if dtype.kind == "b":
        values, others = [False, True], np.ones((2, 3), bool)
    elif dtype.kind in "iu":
        info = np.iinfo(dtype)
        values = [n for n in (0, 1, -1, 2, -2, 3, -7, 8, 31, 32, 64, 100, info.max, info.min + 1) if n >= info.min]
        others = random.integers(info.min + 1, info.max, (2, 100), dtype)
    elif dtype.kind == "c":
        parts = [0.0, 0.5, -1.0, 3.0, 1e-15, -40.0]
        values, others = [complex(a, b) for a in parts for b in parts[:4]], np.ones((2, 1))
    else:
        huge = float(np.finfo(dtype).max) / 5
        sizes = [
            0.0,
            1e-20,
            1e-4,
            0.49999997,
            0.5,
            1,
            1.5,
            2,
            2.5,
            3,
            math.pi,
            10,
            88,
            2**23 - 0.5,
            1e22,
            huge,
            math.inf,
        ]
        values = [*sizes, *(-size for size in sizes), math.nan]
        others = random.normal(size=(2, 600)) * 10 ** np.repeat([0, 1, -2, 4, 12, 30], 100).astype(float)
    x, y = (
        np.concatenate([grid.ravel(), more]).astype(dtype)
        for grid, more in zip(np.meshgrid(*[np.array(values, dtype)] * 2), others)
    )
    return x, y, np.roll(x, 5)


def difference(ours, theirs, operands=(), units=0):
    """A few elements that differ by more than so many units in the last place, or in the sign of a zero, or ""."""
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    if ours.dtype.kind in "biu":
        good = ours == theirs
    else:
        ours, theirs = (x.astype(np.float32) if x.dtype.itemsize < 4 else x for x in (ours, theirs))
        info = np.finfo(ours.dtype)
        with np.errstate(all="ignore"):
            good = np.isclose(ours, theirs, rtol=units * info.eps, atol=info.tiny * 4, equal_nan=True)
        if ours.dtype.kind == "f":
            good &= (ours != 0) | (theirs != 0) | (np.signbit(ours) == np.signbit(theirs))
        else:
            good |= ~np.isfinite(ours) & ~np.isfinite(theirs)
    places = [tuple(place) for place in np.argwhere(~good)]
    shown = places[:: len(places) // 3 + 1]
    return "; ".join(f"{[x[at].item() for x in operands] or at} gives {ours[at]} for {theirs[at]}" for at in shown)
