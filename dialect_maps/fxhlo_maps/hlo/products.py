"""Ops that sum products: matrix products, convolution, triangular systems and Fourier transforms."""

from collections.abc import Sequence
from typing import Literal

import torch

from fxhlo_maps import hlo
from fxhlo_maps.hlo import channels, sizes
from fxhlo_maps.hlo.builder import array_attribute, current, emit, listed
from fxhlo_maps.hlo.dtypes import TensorType
from fxhlo_maps.hlo.reductions import padding_attribute, window_count
from fxhlo_maps.hlo.value import Value

AxisPairs = tuple[Sequence[int], Sequence[int]]
# Which of torch's settings lets eager's kernel multiply float32 in fewer bits. `set_float32_matmul_precision` writes
# "matmul". With None nothing does, as for an op that only happens to be lowered with a product.
Setting = Literal["matmul", "conv", "rnn"] | None
_PRECISIONS = {"none": "HIGHEST", "ieee": "HIGHEST", "tf32": "HIGH", "bf16": "DEFAULT"}


def _precision(setting: Setting, dtype: torch.dtype) -> str:
    """Left unstated, accelerators multiply float32 in fewer bits. Allow that only where torch has been told to."""
    allowed = getattr(torch.backends.mkldnn, setting).fp32_precision if setting and dtype == torch.float32 else "ieee"
    return listed([f"#stablehlo<precision {_PRECISIONS[allowed]}>"] * 2)


def dot_general(
    a: Value,
    b: Value,
    contract: AxisPairs,
    batch: AxisPairs = ((), ()),
    dtype: torch.dtype | None = None,
    setting: Setting = None,
) -> Value:
    """The result has the batch axes, then the other axes of `a`, then those of `b`. Sums are kept in `dtype`."""
    if a.dtype == torch.bool:
        return dot_general(a.to(torch.int32), b.to(torch.int32), contract, batch) != 0
    for left, right in zip(*contract, strict=True):
        hlo.common_size(a.shape[left], b.shape[right])
    shape = (
        *(hlo.common_size(a.shape[left], b.shape[right]) for left, right in zip(*batch, strict=True)),
        *(size for axis, size in enumerate(a.shape) if axis not in (*contract[0], *batch[0])),
        *(size for axis, size in enumerate(b.shape) if axis not in (*contract[1], *batch[1])),
    )
    numbers = (
        f"#stablehlo.dot<lhs_batching_dimensions = {listed(batch[0])}, rhs_batching_dimensions = {listed(batch[1])}, "
        f"lhs_contracting_dimensions = {listed(contract[0])}, rhs_contracting_dimensions = {listed(contract[1])}>"
    )
    result, precision = TensorType(shape, dtype or a.dtype), _precision(setting, a.dtype)
    return emit("dot_general", [a, b], result, dot_dimension_numbers=numbers, precision_config=precision)


def matmul(a: Value, b: Value, dtype: torch.dtype | None = None, setting: Setting = None) -> Value:
    """Matrices in the last two axes; the axes before them broadcast."""
    if b.rank == 2 and b.transposed_from:  # if `a` is one row, XLA would carry out the transpose, and copy a weight
        return dot_general(a, b.transposed_from[0], ([a.rank - 1], [1]), dtype=dtype, setting=setting)
    if b.rank == 2:
        return dot_general(a, b, ([a.rank - 1], [0]), dtype=dtype, setting=setting)
    batch = hlo.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (hlo.broadcast_to(x, (*batch, *x.shape[-2:])) for x in (a, b))
    return dot_general(a, b, ([len(batch) + 1], [len(batch)]), (range(len(batch)),) * 2, dtype, setting)


def convolution(
    x: Value,
    kernel: Value,
    strides: Sequence[int],
    padding: Sequence[tuple[sizes.Size, sizes.Size]],
    dilations: Sequence[int],
    input_dilations: Sequence[int] | None = None,
    groups: int = 1,
    dtype: torch.dtype | None = None,
    batch_groups: int = 1,
) -> Value:
    """In torch's layout: `x` is [batch, channels, *space] and `kernel` is [outputs, channels / groups, *space]."""
    input_dilations = input_dilations or [1] * len(strides)
    padding = [(sizes.plain(low), sizes.plain(high)) for low, high in padding]
    if not all(map(sizes.is_static, padding)):
        before, after = zip((0, 0), (0, 0), *padding)
        x = hlo.pad(x, 0, before, after, [0, 0, *(gap - 1 for gap in input_dilations)])
        padding, input_dilations = [(0, 0)] * len(strides), [1] * len(strides)
    spread = [sizes.plain((size - 1) * gap + 1) for size, gap in zip(x.shape[2:], input_dilations)]
    space = list(map(window_count, spread, kernel.shape[2:], strides, padding, dilations))
    batch, outputs = sizes.floor_divide(x.shape[0], batch_groups), kernel.shape[0]
    layout = current().layout
    x = x if layout == "nchw" else channels.channels_last(x)
    mixes_channels_only = groups == batch_groups == 1 and {*kernel.shape[2:], *input_dilations} == {1}
    if mixes_channels_only and not any(map(any, padding)) and layout is None:
        for axis, (count, stride) in enumerate(zip(space, strides), 1):
            x = hlo.slice_axis(x, axis, 0, count, stride)
        pixels = hlo.reshape(x, [sizes.product(x.shape[:-1]), x.shape[-1]])
        mixed = matmul(pixels, hlo.transpose(hlo.reshape(kernel, kernel.shape[:2]), [1, 0]), dtype, "conv")
        return channels.channels_first(hlo.reshape(mixed, [batch, *space, outputs]))
    for axis, (count, size, (low, _)) in enumerate(zip(space, spread, padding)):
        reach = sizes.plain((kernel.shape[axis + 2] - 1) * dilations[axis] + 1)
        if count == 1 and sizes.is_static((size, reach)):
            padding[axis] = (low, reach - low - size)  # IREE cannot compile a lone window that leaves input unread
    axes = "".join(f", {axis}" for axis in range(len(strides)))
    image, shape = (f"b, f{axes}", (outputs, *space)) if layout == "nchw" else (f"b{axes}, f", (*space, outputs))
    features = "o, i"
    if layout and kernel.transposed_from and kernel.transposed_from[1] == [1, 0, *range(2, kernel.rank)]:
        kernel, features = kernel.transposed_from[0], "i, o"
    result = emit(
        "convolution",
        [x, kernel],
        TensorType((batch, *shape), dtype or x.dtype),
        dimension_numbers=f"#stablehlo.conv<[{image}]x[{features}{axes}]->[{image}]>",
        window_strides=array_attribute(strides),
        padding=padding_attribute(padding),
        lhs_dilation=array_attribute(input_dilations),
        rhs_dilation=array_attribute(dilations),
        feature_group_count=f"{groups} : i64",
        batch_group_count=f"{batch_groups} : i64",
        precision_config=_precision("conv", x.dtype),
    )
    return result if layout == "nchw" else channels.channels_first(result)


def triangular_solve(a: Value, b: Value, *, left: bool, lower: bool, unit_diagonal: bool = False) -> Value:
    """Solve `a x = b`, or `x a = b` if not `left`. Both have the same batch axes.

    The op may take a `unit_diagonal` on trust, so it gets a matrix that is just what its attributes say.
    """
    rows, columns = (hlo.iota(a.shape[-2:], axis) for axis in (0, 1))
    a = hlo.select(rows >= columns if lower else rows <= columns, a, 0)
    a = hlo.select(rows == columns, 1, a) if unit_diagonal else a
    return emit(
        "triangular_solve",
        [a, b],
        b.type,
        left_side=str(left).lower(),
        lower=str(lower).lower(),
        unit_diagonal=str(unit_diagonal).lower(),
        transpose_a="#stablehlo<transpose NO_TRANSPOSE>",
    )


def fft(x: Value, kind: str, lengths: Sequence[int]) -> Value:
    """`kind` is FFT, IFFT, RFFT or IRFFT, over the last one to three axes, whose `lengths` are static."""
    last = lengths[-1] // 2 + 1 if kind == "RFFT" else lengths[-1]
    result = TensorType((*x.shape[:-1], last), x.dtype.to_real() if kind == "IRFFT" else x.dtype.to_complex())
    return emit("fft", [x], result, fft_type=f"#stablehlo<fft_type {kind}>", fft_length=array_attribute(lengths))
