"""Each overload that is tagged core ATen, and each `prims` op, is called by name and compared with eager."""

import functools

import pytest
import torch
import torch._prims
from torch.utils import _pytree as pytree

import fxhlo
from fxhlo.lowering import inventory
from fxhlo_maps import schemas
from support import assert_same

aten, prims = torch.ops.aten, torch.ops.prims

CORE = [op for op in schemas.all_overloads("aten") if torch.Tag.core in op.tags]
# Inductor adds ops of its own to the namespace once it is imported.
PRIMS = [op for op in schemas.all_overloads("prims") if hasattr(torch._prims, op.overloadpacket.__name__)]
OPS = sorted([*CORE, *PRIMS], key=str)
# Their fake kernels give a tensor where the schema says a number, so torch.export cannot capture them.
NOT_CAPTURED = {prims.item.default, prims.maximum_value.default, prims.minimum_value.default}
# In place of eager, which has no kernel for the first, and for the second gives another dtype than it traces.
REFERENCES = {
    prims.xor_sum.default: lambda x, axes: functools.reduce(torch.bitwise_xor, x.unbind(*axes)),
    prims.signbit.default: lambda x: x.signbit().to(x.dtype),
}
SHARDS = 4

_random = torch.Generator().manual_seed(0)
x, y, row, line, image, volume, kernel = (
    torch.rand(shape, generator=_random) + 0.1
    for shape in [(3, 3), (3, 3), (3,), (2, 3, 4), (2, 3, 4, 4), (1, 2, 4, 4, 4), (3, 3, 1, 1)]
)
whole, ids, mask, z = (x * 20).long(), (y * 2).long(), x > 0.5, torch.complex(x, y)
NEW = dict(dtype=torch.float32, device=torch.device("cpu"), requires_grad=False)
CONVOLUTION = [1, 1], [0, 0], [1, 1], False, [0, 0], 1
POOLED = aten.max_pool2d_with_indices(image, [2, 2])

# The arguments by an op's name, or by its name and overload. A dict at the end holds the keywords.
# Any other op gets a matrix for each tensor that it needs, and 2 for each number.
ARGUMENTS = {
    "_adaptive_avg_pool2d": (image, [3, 2]),
    "_adaptive_avg_pool2d_backward": (POOLED[0], image),
    "_adaptive_avg_pool3d": (volume, [3, 2, 1]),
    "_cdist_forward": (x, y, 3.0, None),
    "_embedding_bag": (x, ids.flatten(), torch.tensor([0, 4]), False, 2),  # only `max` fills every result
    "_fft_c2r": (z, [1], 2, 4),
    "_fft_r2c": (x, [1], 0, True),
    "_local_scalar_dense": (x[0, 0].clone(),),
    "_log_softmax _softmax": (x, 1, False),
    "_native_batch_norm_legit.default": (image, row, row, row.clone(), row.clone(), True, 0.1, 1e-5),
    "_native_batch_norm_legit.no_stats": (image, row, row, True, 0.1, 1e-5),
    "_native_batch_norm_legit_no_training": (image, row, row, row, row, 0.1, 1e-5),
    "adaptive_avg_pool1d avg_pool1d": (line, [3]),
    "any.dim cumsum max min prod.dim_int sym_size sym_stride topk unsqueeze squeeze.dim": (x, 1),
    "arange": (1, 8, 2),
    "as_strided": (x, [2, 2], [1, 2], 1),
    "as_strided_scatter": (x, row, [3], [2], 1),
    "atan2.out": (x, y, dict(out=x.clone())),
    "avg_pool2d max_pool2d_with_indices": (image, [2, 3]),
    "avg_pool2d_backward": (POOLED[0], image, [2, 2], [2, 2], [0, 0], False, True, None),
    "avg_pool3d max_pool3d_with_indices": (volume, [2, 3, 1]),
    "bitwise_and.Scalar bitwise_or.Scalar bitwise_xor.Scalar": (whole, 6),
    "bitwise_and bitwise_or bitwise_xor gcd shift_left shift_right_arithmetic": (whole, ids),
    "bitwise_not": (whole,),
    "bmm": (line, line.mT.contiguous()),
    "broadcast_in_dim": (x, [3, 2, 3], [0, 2]),
    "cat": ([x, y], 1),
    "clamp.default": (x, 0.3, 0.6),
    "clamp.Tensor": (x, y),
    "col2im": (image[:, :1].reshape(2, 4, 4), [3, 3], [2, 2], [1, 1], [0, 0], [1, 1]),
    "collapse collapse_view": (line, 0, 1),
    "conj conj_physical imag real": (z,),
    "constant_pad_nd reflection_pad1d": (line, [1, 2]),
    "convert_element_type view_of_dtype": (x, torch.int32),
    "convolution": (image, kernel, row, *CONVOLUTION),
    "convolution_backward": (image, image, kernel, [3], *CONVOLUTION, [True] * 3),
    "copy_strided": (x, [1, 3]),
    "copy_to": (x.clone(), y),
    "device_put": (x, torch.device("cpu")),
    "div.Scalar_mode": (x, 0.25, dict(rounding_mode="floor")),
    "div.Tensor_mode": (x, y, dict(rounding_mode="trunc")),
    "embedding": (x, ids),
    "embedding_dense_backward": (x, ids[0], 4, -1, False),
    "empty.memory_format rand randn": ([2, 3],),
    "empty.default": ([2, 3], NEW),
    "empty_permuted": ([2, 3], [1, 0], NEW),
    "aten.empty_strided": ([2, 3], [1, 2]),
    "prims.empty_strided": ([2, 3], [1, 2], NEW),
    "expand repeat": (x, [2, 3, 3]),
    "fft_c2c": (z, dict(dim=[1], forward=False)),
    "fft_c2r": (z, dict(dim=[1], last_dim_size=4)),
    "fft_r2c": (x, dict(dim=[1], onesided=True)),
    "flip rev mean.dim sum var prims.amax prims.amin prims.prod": (x, [1]),
    "aten.full": ([2, 3], 1.5),
    "prims.full": ([2, 3], 1.5, NEW),
    "prims.full_like": (x, 1.5, NEW),
    "gather": (x, 1, ids),
    "grid_sampler_2d": (image, image[..., :2].contiguous(), 0, 0, False),
    "index": (x, [None, ids]),
    "index_put": (x, [ids[0, :1]], row),
    "index_select": (x, 1, ids[0]),
    "iota": (4, NEW | dict(start=1, step=2, dtype=torch.int64)),
    "masked_scatter": (x, mask, y),
    "max_pool2d_with_indices_backward": (POOLED[0], image, [2, 2], [2, 2], [0, 0], [1, 1], False, POOLED[1]),
    "native_dropout": (x, 0.5, False),
    "native_group_norm": (image, row, row, 2, 3, 16, 1, 1e-5),
    "native_group_norm_backward": (image, image, x[:2].clone(), y[:2].clone(), row, 2, 3, 16, 3, [True] * 3),
    "native_layer_norm": (x, [3], row, row, 1e-5),
    "native_layer_norm_backward": (x, y, [3], row[:, None], row[:, None], row, row, [True] * 3),
    "normal": ([2, 3], NEW | dict(mean=0.0, std=1.0)),
    "permute transpose": (line, [2, 0, 1]),
    "randperm": (5,),
    "reflection_pad2d replication_pad2d": (image, [1, 2, 0, 1]),
    "reflection_pad3d replication_pad3d": (volume, [1, 2, 0, 1, 2, 0]),
    "reshape view": (line, [6, 4]),
    "resize": (torch.empty(0), [2, 0]),
    "resize_": (x, [2, 4]),
    "prims.scalar_tensor": (2, dict(dtype=torch.float64, device=torch.device("cpu"))),
    "scatter.src scatter_add": (x, 1, ids, y),
    "scatter.value": (x, 1, ids, 7),
    "scatter_reduce": (x, 1, ids, y, "amax"),
    "select": (x, 1, -1),
    "select_scatter": (x, row, 1, -1),
    "prims.signbit": (x - y,),
    "split_dim": (line, 2, 2),
    "split_with_sizes": (x, [1, 2]),
    "squeeze": (kernel, [2]),
    "svd": (x.abs().diag().diag(), dict(full_matrices=False)),
    "uniform": ([2, 3], dict(low=0.0, high=1.0, dtype=torch.float32, device=torch.device("cpu"), stride=[3, 1])),
    "upsample_bilinear2d": (image, [5, 7], True, None),
    "upsample_nearest2d": (image, None, [1.5, 2.0]),
    "prims.var": (x, [1], 1),
    "where": (mask, x, y),
    "xor_sum": (whole, [1]),
    "_sink_tokens": ([],),
}
BY_NAME = {name: arguments for names, arguments in ARGUMENTS.items() for name in names.split()}
# Only the shapes and dtypes of these are fixed.
UNFIXED = {"empty", "empty_permuted", "empty_strided", "normal", "rand", "randn", "randperm", "uniform"}


def call_of(op):
    namespace, name, overload = str(op).split(".")
    for key in (f"{namespace}.{name}", f"{name}.{overload}", name):
        if key in BY_NAME:
            *args, last = BY_NAME[key]
            return (args, last) if isinstance(last, dict) else ([*args, last], {})
    matrices = iter([x, y, x * y])
    needed = [each for each in op._schema.arguments if not each.has_default_value()]
    return [next(matrices) if str(each.type) == "Tensor" else 2 for each in needed], {}


def test_fxhlo_ops_lists_them_all():
    assert len(CORE) > 180 and len(PRIMS) > 120
    assert [str(op) for op in OPS if not inventory.lowering_of(op)] == []


@pytest.mark.parametrize("shard", range(SHARDS))
def test_every_overload_matches_eager(shard):
    ops = {str(op): op for op in OPS[shard::SHARDS] if op not in NOT_CAPTURED}
    leaves, tree = pytree.tree_flatten({name: call_of(op) for name, op in ops.items()})
    tensors = tuple({id(leaf): leaf for leaf in leaves if isinstance(leaf, torch.Tensor)}.values())

    def model(*inputs):
        given = {id(old): new for old, new in zip(tensors, inputs)}
        calls = pytree.tree_unflatten([given[id(leaf)].clone() if id(leaf) in given else leaf for leaf in leaves], tree)
        return {name: ops[name](*args, **kwargs) for name, (args, kwargs) in calls.items()}

    inputs = tuple(tensor.clone() for tensor in tensors)
    results = fxhlo.export(model, inputs)(*inputs)
    ops |= {name: REFERENCES[op] for name, op in ops.items() if op in REFERENCES}
    expected = model(*inputs)
    for name in ops:
        pair = results[name], expected[name]
        if name.split(".")[1] in UNFIXED:
            pair = [torch.zeros_like(each) for each in pair]
        try:
            assert_same(*pair)
        except AssertionError as error:
            raise AssertionError(f"{name}: {error}") from None
