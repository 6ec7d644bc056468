"""Functions that StableHLO has no op for, written out by its own CHLO expansions.

Legalising CHLO on dynamic shapes leaves `shape` ops behind. So each function is expanded once, on scalars, and the
resulting steps are replayed on whatever shape is at hand.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from jax.extend.mlir import ir

from fxhlo_maps import hlo
from fxhlo_maps.errors import UnsupportedError
from fxhlo_maps.hlo.builder import current, run_passes
from fxhlo_maps.hlo.channels import pointwise
from fxhlo_maps.hlo.dtypes import DTYPES, TensorType
from fxhlo_maps.hlo.value import Operand, Value


class _Step(NamedTuple):
    name: str
    operands: list[int]  # positions among the arguments and the earlier steps
    dtype: torch.dtype
    attributes: dict[str, str]


@functools.cache
def _expansion(name: str, arity: int, dtype: torch.dtype) -> list[_Step]:
    scalar = TensorType((), dtype).mlir()
    names = [f"%x{index}" for index in range(arity)]
    try:
        module = ir.Module.parse(
            f"""func.func @f({", ".join(f"{name}: {scalar}" for name in names)}) -> {scalar} {{
              %y = "chlo.{name}"({", ".join(names)}) : ({", ".join([scalar] * arity)}) -> {scalar}
              return %y : {scalar}
            }}""",
            current().context,
        )
    except ir.MLIRError:
        raise UnsupportedError(f"{name} is not defined for {dtype}") from None
    run_passes(module, "func.func(chlo-legalize-to-stablehlo),cse")
    block = module.body.operations[0].regions[0].blocks[0]
    dtypes = {TensorType((), dtype).mlir(): dtype for dtype in DTYPES}
    positions = {argument: index for index, argument in enumerate(block.arguments)}
    steps = []
    for view in list(block.operations)[:-1]:
        op = view.operation
        operands = [positions[operand] for operand in op.operands]
        attributes = {key: str(op.attributes[key]) for key in op.attributes}
        steps.append(_Step(op.name.removeprefix("stablehlo."), operands, dtypes[str(op.result.type)], attributes))
        positions[op.result] = len(positions)
    return steps


def _expanded(name: str) -> Callable[..., Value]:
    def apply(*operands: Operand) -> Value:
        values = hlo.same_dtype(*operands)
        if (dtype := values[0].dtype) != hlo.stored(dtype):
            return apply(*(value.to(hlo.stored(dtype)) for value in values)).to(dtype)
        for step in _expansion(name, len(values), values[0].dtype):
            inputs = hlo.broadcast_together(*(values[position] for position in step.operands))
            values.append(pointwise(step.name, inputs, step.dtype, **step.attributes))
        return values[-1]

    return apply


asin = _expanded("asin")
acos = _expanded("acos")
atan = _expanded("atan")
sinh = _expanded("sinh")
cosh = _expanded("cosh")
asinh = _expanded("asinh")
acosh = _expanded("acosh")
atanh = _expanded("atanh")
erf = _expanded("erf")
erfc = _expanded("erfc")
erf_inv = _expanded("erf_inv")
lgamma = _expanded("lgamma")
digamma = _expanded("digamma")
polygamma = _expanded("polygamma")
zeta = _expanded("zeta")
bessel_i1e = _expanded("bessel_i1e")
next_after = _expanded("next_after")
