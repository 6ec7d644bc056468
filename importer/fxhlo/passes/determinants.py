"""Gives a determinant's LU factors the meaning that they have in eager.

To spare a copy, eager factorises the transpose of a real, contiguous matrix, and the gradient that autograd writes down
counts on that. A rule cannot see strides, so the transpose is put in the graph.
"""

from typing import Any

import torch
from torch.fx import Graph, Node

from fxhlo.adapters.torch_internals import expression
from fxhlo.capture.graphs import Rewriter, attribute, map_leaves
from fxhlo_maps.hlo import sizes

aten = torch.ops.aten

# The position of the factors among the results. The pivots follow.
_FACTORS = {aten._linalg_det.default: 1, aten._linalg_slogdet.default: 2}


def _typical(size: Any) -> int:
    """Contiguity does not depend on what a dynamic size is, as long as it is more than 1."""
    size = expression(size)
    return sizes.substituted(size, dict.fromkeys(sizes.symbols_in(size), 64))


def factorises_transpose(node: Node) -> bool:
    """Whether this is such a determinant, and something reads its factors."""
    if node.target not in _FACTORS:
        return False
    if not any(user.op == "output" or (user.users and user.args[1] >= _FACTORS[node.target]) for user in node.users):
        return False
    matrix = node.args[0].meta["val"]
    shape, strides = map_leaves(_typical, (list(matrix.shape), list(matrix.stride())))
    return not matrix.is_complex() and torch.empty_strided(shape, strides, device="meta").is_contiguous()


def with_transposes(graph: Graph) -> Graph:
    rewriter = Rewriter()
    copies: dict[Node, Any] = {}
    for node in graph.nodes:
        args, kwargs = map_leaves(
            lambda leaf: copies[leaf] if isinstance(leaf, Node) else leaf, (node.args, node.kwargs)
        )
        if node.op == "placeholder":
            copies[node] = rewriter.placeholder(node)
        elif node.op == "get_attr":
            copies[node] = attribute(node)
        elif node.op == "output":
            rewriter.graph.output(args[0])
        else:
            if factorises_transpose(node):  # the matrix is square, so its transpose has its type
                args = [
                    rewriter.call(aten.transpose_copy.int, (args[0], -2, -1), {}, node, val=node.args[0].meta["val"])
                ]
            copies[node] = rewriter.call(node.target, args, kwargs, node)
    return rewriter.graph
