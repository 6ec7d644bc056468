"""Python numbers read from tensors, and assertions about them."""

from typing import Any

import torch

from fxhlo_maps import hlo
from fxhlo_maps.hlo import Size, TensorType, Value
from fxhlo_maps.registry import rule

aten, prims = torch.ops.aten, torch.ops.prims


@rule(aten.item, aten._local_scalar_dense, prims.item)
def item(x: Value) -> Value:
    return x


@rule(aten.sym_size.int)
def size(x: Value, axis: int) -> Size:
    return x.shape[axis]


@rule(aten.size.default, aten.sym_size.default)
def shape(x: Value) -> list[Size]:
    """`make_fx` leaves this behind where a kernel asks a tensor of dynamic shape for plain ints."""
    return list(x.shape)


@rule(aten.sym_stride.int, aten.sym_storage_offset.default)
def layout(x: Value, *axis: int, out: Size) -> Size:
    """Only assertions read a stride that depends on data. Any other use of it is refused as an unknown size."""
    return out


@rule(aten._assert_scalar.default)
def assert_scalar(condition: Any, message: str) -> None:
    if hlo.is_defined(condition):
        hlo.require(condition, message)


@rule(aten._assert_async)
def assert_async(condition: Value, message: str = "an assertion failed") -> None:
    hlo.check(lambda: condition.to(torch.bool), message)


@rule(aten.sym_constrain_range.default, aten.sym_constrain_range_for_size.default)
def constrain_range(number: Size, *, min: int | None, max: int | None) -> None:
    for holds in (min is None or number >= min, max is None or number <= max):
        hlo.require(holds, f"a number must lie between {min} and {max}")


@rule(aten._assert_tensor_metadata.default)
def assert_metadata(x: Value, *expected: Any, **placement: Any) -> None:
    """Every value has been checked against its node's type already."""


# Tokens keep effects in order. A check has no effect but on the status, so they carry nothing.
@rule(aten._make_dep_token, prims._make_token)
def token(*, out: TensorType) -> Value:
    return hlo.full(out.shape, 0, out.dtype)


@rule(prims._sink_tokens)
def sink_tokens(tokens: list[Value]) -> None:
    """Nothing is waiting."""


@rule(aten._functional_assert_async)
def assert_async_in_order(condition: Value, message: str, earlier: Value) -> Value:
    assert_async(condition, message)
    return earlier


@rule(aten._functional_assert_scalar)
def assert_scalar_in_order(condition: Any, message: str, earlier: Value) -> Value:
    assert_scalar(condition, message)
    return earlier


@rule(aten._functional_sym_constrain_range, aten._functional_sym_constrain_range_for_size)
def constrain_range_in_order(number: Size, low: int | None, high: int | None, earlier: Value) -> Value:
    constrain_range(number, min=low, max=high)
    return earlier


@rule(prims.maximum_value, prims.minimum_value)
def limit_of_dtype(dtype: torch.dtype, *, out: Size) -> Size:
    """Torch has worked it out already."""
    return out
