"""A back end in NumPy that knows 23 StableHLO ops. docs/bring-up.md takes it from its first test to GPT-2's text."""

import functools
import math

import numpy as np
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters.mlir import make_ir_context

DTYPES = {"i1": "?", "i8": "i1", "ui8": "u1", "i32": "i4", "i64": "i8", "f16": "f2", "f32": "f4", "f64": "f8"}
ELEMENTWISE = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": lambda x, y: x / y if x.dtype.kind == "f" else (x - np.fmod(x, y)) // y,  # integers round towards zero
    "maximum": np.maximum,
    "exponential": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "select": np.where,
    "convert": lambda x: x,  # every result is cast to its type
}
ORDER = dict(EQ=np.equal, NE=np.not_equal, LT=np.less, LE=np.less_equal, GT=np.greater, GE=np.greater_equal)


def broadcast_in_dim(op, x):
    axes, shape = list(op.broadcast_dimensions), op.result.type.shape
    new_axes = [axis for axis in range(len(shape)) if axis not in axes]
    return np.broadcast_to(np.expand_dims(x.transpose(np.argsort(axes)), new_axes), shape)


def dot_general(op, x, y):
    numbers = stablehlo.DotDimensionNumbers(op.dot_dimension_numbers)
    batch, contracted = numbers.lhs_batching_dimensions, numbers.lhs_contracting_dimensions
    shared = dict(zip(numbers.rhs_batching_dimensions + numbers.rhs_contracting_dimensions, batch + contracted))
    left, right = list(range(x.ndim)), [shared.get(axis, x.ndim + axis) for axis in range(y.ndim)]
    free = [label for label in left + right if label not in batch + contracted]
    return np.einsum(x, left, y, right, batch + free, optimize=True)


def reduce(op, *operands):
    """Halves the reduced axes with the op's own body, until one element is left."""
    axes, shape, count = list(op.dimensions), op.results[0].type.shape, len(op.results)
    size = math.prod(operands[0].shape[axis] for axis in axes)
    rows = [np.moveaxis(x, axes, range(len(axes))).reshape(size, *shape) for x in operands[:count]]
    rows = [np.concatenate([np.full((1, *shape), start), x]) for x, start in zip(rows, operands[count:])]
    while half := len(rows[0]) // 2:
        folded = evaluate(op.body, [x[:half] for x in rows] + [x[half : 2 * half] for x in rows])
        rows = [np.concatenate([new, x[2 * half :]]) for new, x in zip(folded, rows)]
    return [x[0] for x in rows]


def gather(op, x, indices):
    """For each axis of `x`, where each element of the result lies on it."""
    numbers, grid = (
        stablehlo.GatherDimensionNumbers(op.dimension_numbers),
        np.indices(op.result.type.shape, sparse=True),
    )
    vector, batch = numbers.index_vector_dim, [g for axis, g in enumerate(grid) if axis not in numbers.offset_dims]
    starts = np.moveaxis(indices if vector < indices.ndim else indices[..., None], vector, 0)
    offsets = iter(grid[axis] for axis in numbers.offset_dims)
    dropped = numbers.collapsed_slice_dims + numbers.operand_batching_dims
    places = [0 if axis in dropped else next(offsets) for axis in range(x.ndim)]
    for axis, start in zip(numbers.start_index_map, starts):
        places[axis] = places[axis] + np.clip(start[tuple(batch)], 0, x.shape[axis] - op.slice_sizes[axis])
    for axis, other in zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims):
        places[axis] = batch[other - (other > vector)]
    return np.broadcast_to(x[tuple(places)], op.result.type.shape)


KERNELS = {name: lambda op, *xs, f=function: f(*xs) for name, function in ELEMENTWISE.items()} | {
    "constant": lambda op: np.broadcast_to(np.array(op.value), op.result.type.shape),
    "iota": lambda op: np.indices(op.result.type.shape)[op.iota_dimension.value],
    "compare": lambda op, x, y: ORDER[stablehlo.ComparisonDirectionAttr(op.comparison_direction).value](x, y),
    "reshape": lambda op, x: x.reshape(op.result.type.shape),
    "transpose": lambda op, x: x.transpose(list(op.permutation)),
    "slice": lambda op, x: x[tuple(map(slice, op.start_indices, op.limit_indices, op.strides))],
    "concatenate": lambda op, *xs: np.concatenate(xs, op.dimension.value),
    **{kernel.__name__: kernel for kernel in (broadcast_in_dim, dot_general, reduce, gather)},
}


def evaluate(region, arguments):
    *ops, end = region.blocks[0].operations
    values = dict(zip(region.blocks[0].arguments, arguments))
    for op in ops:
        kernel = KERNELS.get(op.name.removeprefix("stablehlo."))
        if kernel is None:
            raise NotImplementedError(f"no kernel for {op.name}")
        results = kernel(op, *(values[operand] for operand in op.operands))
        for result, array in zip(op.results, results if isinstance(results, list) else [results]):
            values[result] = np.asarray(array, DTYPES[str(result.type.element_type)])
    return [values[operand] for operand in end.operands]


@functools.lru_cache(8)
def parse(artifact):
    return stablehlo.deserialize_portable_artifact(make_ir_context(), artifact)


def run(artifact, arrays):
    """All that fxhlo asks of a back end: the results of `@main`, from a portable artifact and its arguments."""
    main = next(function for function in parse(artifact).body if function.sym_name.value == "main")
    with np.errstate(all="ignore"):
        return evaluate(main.body, arrays)
