"""Rules for the composite ops that every model repeats, which spare the import a decomposition each."""

from typing import Any

import torch

from fxhlo_maps import hlo
from fxhlo_maps.calling import Axis
from fxhlo_maps.hlo import Size, TensorType, Value
from fxhlo_maps.registry import rule
from fxhlo_maps.rules.nn import normalization
from fxhlo_maps.schemas import overloads

aten = torch.ops.aten

# Composite ops that have a rule, here or in their family's file, by the op that eager runs for them. Users who replace
# that op expect to see it, so for them the composite is decomposed after all.
SHORTCUTS = {
    op: [overload for name in names.split() for overload in overloads(getattr(aten, name))]
    for op, names in {
        aten._softmax.default: "softmax",
        aten._log_softmax.default: "log_softmax",
        aten.native_layer_norm.default: "layer_norm",
        aten._native_batch_norm_legit_no_training.default: "batch_norm",
        aten.convolution.default: "conv1d conv2d conv3d _convolution_mode "
        "conv_transpose1d conv_transpose2d conv_transpose3d",
        aten.max_pool2d_with_indices.default: "max_pool2d max_pool1d_with_indices",
        aten.max_pool3d_with_indices.default: "max_pool3d",
        aten.avg_pool2d.default: "avg_pool1d",
        aten.adaptive_max_pool2d.default: "adaptive_max_pool1d",
        aten._adaptive_avg_pool2d.default: "adaptive_avg_pool1d adaptive_avg_pool2d",
        aten._adaptive_avg_pool3d.default: "adaptive_avg_pool3d",
        aten.linalg_cholesky_ex.default: "linalg_cholesky",
        aten.constant_pad_nd.default: "pad",
        aten.addmm.default: "linear",
        aten.matmul.default: "linear",
        aten.mm.default: "linear matmul",
        aten.mv.default: "linear matmul",
        aten.dot.default: "linear matmul",
        aten.bmm.default: "matmul einsum scaled_dot_product_attention",
        aten._to_copy.default: "to type_as",
    }.items()
}


@rule(aten.softmax.int, promote="x", widen="x")
def softmax(x: Value, axis: Axis, *, out: TensorType) -> Value:
    return normalization.softmax(x, axis, False)


@rule(aten.log_softmax.int, promote="x", widen="x")
def log_softmax(x: Value, axis: Axis, *, out: TensorType) -> Value:
    return normalization.log_softmax(x, axis, False)


@rule(aten.layer_norm, widen="x")
def layer_norm(x: Value, shape: list[Size], weight: Value | None, bias: Value | None, eps: float, cudnn: bool) -> Value:
    return normalization.layer_norm(x, shape, weight, bias, eps)[0]


@rule(aten.batch_norm, widen="x")
def batch_norm(
    x: Value, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, momentum: float, eps: float, cudnn: bool
) -> Value:
    if training:
        return NotImplemented
    return normalization.scaled_and_shifted(x, weight, bias, mean, hlo.rsqrt(variance.to(x.dtype) + eps))
