"""Takes back what torch assumes of `masked_select`: that it gives no more elements than its input has.

With a mask that the input is broadcast to, it can.
"""

import sympy
import torch
from torch.fx import Graph, Node

from fxhlo.capture.graphs import result_type
from fxhlo_maps.hlo import sizes

aten = torch.ops.aten


def miscounted(graph: Graph) -> dict[sympy.Symbol, Node]:
    """Each such call, by the symbol for its count."""
    found = {}
    for node in graph.find_nodes(op="call_function", target=aten.masked_select.default):
        (count,), x, mask = (result_type(each).shape for each in (node, *node.args))
        is_broadcast = len(mask) > len(x) or any(a == 1 != b for a, b in zip(x[::-1], mask[::-1]))
        if is_broadcast and isinstance(count, sympy.Symbol):
            found[count] = node
    return found


def without_their_bounds(graph: Graph) -> Graph:
    limits = {
        sympy.Le(count, sizes.product(result_type(node.args[0]).shape)) for count, node in miscounted(graph).items()
    }
    copy = Graph(graph.owning_module)
    copy.output(copy.graph_copy(graph, {}))
    for node in copy.find_nodes(op="call_function", target=aten._assert_scalar.default):
        if isinstance(node.args[0], Node) and result_type(node.args[0]) in limits:
            copy.erase_node(node)
    return copy
