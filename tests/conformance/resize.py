"""Inputs of a second size for a program exported with dynamic axes."""

import torch


def other_sizes(case, exported):
    """Candidates, most changed first. The caller keeps the first that the exported program and eager accept."""
    inputs = [node.meta["val"] for node in exported.graph.find_nodes(op="placeholder")]
    inputs = inputs[len(inputs) - len(case.tensors) :]  # lifted constants come first
    shapes = [[size.node.expr if isinstance(size, torch.SymInt) else size for size in x.shape] for x in inputs]
    example = {
        size: actual
        for shape, tensor in zip(shapes, case.tensors)
        for size, actual in zip(shape, tensor.shape)
        if getattr(size, "is_Symbol", False)
    }
    if not example:
        return
    # Shrinking comes first, as a corner of a matrix stays as definite as the whole. Sizes 0 and 1 are special to torch.
    changes = (lambda n: n - 1 if n > 2 else n, lambda n: n + 1, lambda n: 2 * n)
    groups = [set(example)] + [{size for size in example if example[size] == n} for n in sorted(set(example.values()))]
    groups += [{size} for size in example]
    seen = [example]
    for group in groups:
        for change in changes:
            sizes = {size: change(n) if size in group else n for size, n in example.items()}
            if sizes not in seen:
                seen.append(sizes)
                yield case.with_tensors(
                    [_resize(tensor, _evaluate(shape, sizes, tensor)) for shape, tensor in zip(shapes, case.tensors)]
                )


def _evaluate(shape, sizes, tensor):
    values = [size if isinstance(size, int) else size.xreplace(sizes) for size in shape]
    return [max(int(n), 0) if getattr(n, "is_number", True) else old for n, old in zip(values, tensor.shape)]


def _resize(tensor, shape):
    """Cut or extend each axis, keeping to the range of the values, which is the domain of the op."""
    if tensor.numel() == 0:
        return tensor.new_zeros(shape)
    result = tensor
    for axis, size in enumerate(shape):
        result = result.index_select(axis, torch.arange(size) % tensor.shape[axis])
    if tensor.is_floating_point() and tensor.isfinite().all():
        # Repeated rows would make every matrix singular.
        corner = tuple(slice(size) for size in tensor.shape)
        fresh = torch.lerp(tensor.min(), tensor.max(), torch.rand(shape, dtype=tensor.dtype))
        fresh[corner] = result[corner]
        return fresh
    if tensor.ndim == 1 and not tensor.is_complex() and tensor.equal(tensor.sort().values):
        return result.sort().values  # offsets and boundaries have to ascend
    return result.clone()
