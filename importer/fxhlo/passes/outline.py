"""Moves the nodes of a marked region, or of one call of a chosen module class, into a single `region` node."""

import itertools
import json
import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from fxhlo.capture.graphs import ORIGINAL_OP, REREAD, attribute, leaves, site_of
from fxhlo.capture.marks import MARK_INPUTS, MARK_OUTPUTS
from fxhlo.options import composites
from fxhlo.passes.custom import BORROWED_PLACE
from fxhlo_maps.errors import UnsupportedError


class Heading(NamedTuple):
    name: str
    attributes: str  # as JSON


def region(body: Callable[..., Any], name: str, attributes: str, inputs: Sequence[Any]) -> Any:
    """Both the target of the node and its rule. The node holds the body as a graph."""
    return composites.around(name, lambda inner: body(*inner), inputs, json.loads(attributes))


def has_marks(graph: Graph) -> bool:
    return any(graph.find_nodes(op="call_function", target=op) for op in (MARK_INPUTS, MARK_OUTPUTS))


class Outliner:
    """Edits a graph that is the importer's own copy."""

    def __init__(self, classes: Sequence[type], model: Any, weights: Collection[str]) -> None:
        self.classes = {f"{kin.__module__}.{kin.__qualname__}": cls for cls in classes for kin in _family(cls)}
        self.classes |= {f"{cls.__module__}.{cls.__qualname__}": cls for cls in classes}
        self.modules = dict(model.named_modules(remove_duplicate=False)) if isinstance(model, torch.nn.Module) else {}
        self.weights = weights  # the names of their placeholders

    def run(self, graph: Graph, enclosing: Collection[str]) -> None:
        for end in graph.find_nodes(op="call_function", target=MARK_OUTPUTS):
            self._marked_region(end)
        for start in graph.find_nodes(op="call_function", target=MARK_INPUTS):
            _remove_mark(start)  # its outputs were never used
        self._modules(graph, enclosing)

    def _marked_region(self, end: Node) -> None:
        outputs, name, attributes = end.args
        needed = _ancestors(end, lambda node: node.target is MARK_INPUTS and node.args[1] == name)
        starts = sorted(node for node in needed if node.target is MARK_INPUTS and node.args[1] == name)
        if not starts:
            raise _refusal(end, f"the marked outputs of {name} do not come from its marked inputs")
        members: dict[Node, None] = {}
        node = starts[0]
        while (node := node.next) is not end:
            is_mark = node in starts or (node.target is operator.getitem and node.args[0] in starts)
            if not is_mark and (node in needed or any(source in members for source in node.all_input_nodes)):
                members[node] = None
        if any(tensor in members for start in starts for tensor in start.args[0]):
            raise _refusal(end, f"a marked input of {name} is computed inside the region")
        # Each marked input is an operand of its own, even if one tensor is marked twice.
        inputs = [(tensor, _items(start, index)) for start in starts for index, tensor in enumerate(start.args[0])]
        self._outline(list(members), Heading(name, attributes), end, inputs, marked=outputs)
        for start in starts:
            _remove_mark(start)

    def _modules(self, graph: Graph, enclosing: Collection[str]) -> None:
        placed = [node for node in graph.nodes if _has_place(node)]
        for call, run in itertools.groupby(placed, lambda node: self._outermost_call(node, enclosing)):
            nodes = list(run)
            # What a pass added far from its neighbour is no second call of that neighbour's module.
            if call is not None and not all(BORROWED_PLACE in node.meta for node in nodes):
                members = [nodes[0]]
                while members[-1] is not nodes[-1]:
                    members.append(members[-1].next)
                key, path, cls = call
                name = composites.valid_name(f"{cls.__module__.partition('.')[0]}.{cls.__name__}")
                heading = Heading(name, _settings(self.modules.get(path)))
                self._modules(self._outline(members, heading, nodes[-1]).args[0], [*enclosing, key])
        for node in graph.find_nodes(op="call_function", target=region):
            if _MARKED in node.meta:
                self._modules(node.args[0], [*enclosing, *node.meta.get("nn_module_stack", ())])

    def _outermost_call(self, node: Node, enclosing: Collection[str]) -> tuple[str, str, type] | None:
        for key, (path, kind) in node.meta["nn_module_stack"].items():
            name = kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__qualname__}"
            if name in self.classes and key not in enclosing:
                return key, path, self.classes[name]
        return None

    def _outline(
        self,
        members: list[Node],
        heading: Heading,
        last: Node,
        declared: Sequence[tuple[Node, list[Node]]] = (),
        marked: Sequence[Node] = (),
    ) -> Node:
        """Each `declared` input comes with the nodes that stand for it. What else is read or used outside follows."""
        inside, body, graph = set(members), Graph(), last.graph
        covered = {node for _, nodes in declared for node in nodes}
        read = [source for node in members for source in node.all_input_nodes] + list(marked)
        others = sorted(dict.fromkeys(n for n in read if n not in inside | covered), key=self._is_weight)
        inputs = [*declared, *((node, [node]) for node in others)]
        copies: dict[Node, Any] = {}
        for source, nodes in inputs:
            placeholder = body.placeholder(source.name)
            placeholder.meta = dict(source.meta)
            copies |= dict.fromkeys(nodes, placeholder)
        for node in members:
            copies[node] = attribute(node) if node.op == "get_attr" else body.node_copy(node, copies.__getitem__)
        end = {last} if marked else set()
        escaping = [node for node in members if node.users.keys() - inside - end]
        outputs = [*marked, *(node for node in escaping if node not in marked)]
        body.output([copies[node] for node in outputs])

        with graph.inserting_before(last if marked else last.next):
            node = graph.call_function(region, (body, *heading, [source for source, _ in inputs]))
            node.meta = {**last.meta, ORIGINAL_OP: heading.name, "val": [each.meta.get("val") for each in outputs]}
            for index, output in enumerate(outputs):
                item = graph.call_function(operator.getitem, (node, index))
                item.meta = {**node.meta, "val": output.meta.get("val")}
                for old in _items(last, index) if index < len(marked) else []:
                    old.replace_all_uses_with(item)
                    graph.erase_node(old)
                if output in inside:
                    output.replace_all_uses_with(item, lambda user: user not in inside | end)
        if marked:
            node.meta[_MARKED] = True
        for old in [*end, *reversed(members)]:
            graph.erase_node(old)
        return node

    def _is_weight(self, node: Node) -> bool:
        return node.op == "placeholder" and node.name in self.weights


_MARKED = "fxhlo_marked"


def _family(cls: type[Any]) -> Iterator[type]:
    """A graph knows a module's class by name only, so subclasses are listed beforehand."""
    yield cls
    for subclass in cls.__subclasses__():
        yield from _family(subclass)


def _has_place(node: Node) -> bool:
    """Whether a node says which module is running. Sizes and assertions are moved about by torch."""
    is_tensor = any(isinstance(leaf, torch.Tensor) for leaf in leaves(node.meta.get("val")))
    return node.op == "call_function" and is_tensor and "nn_module_stack" in node.meta and REREAD not in node.meta


def _settings(module: torch.nn.Module | None) -> str:
    """A module's plain public attributes, such as a norm's `eps`."""

    def is_plain(value: Any) -> bool:
        items = value if isinstance(value, list | tuple) else [value]
        return all(isinstance(item, float | str) or (isinstance(item, int) and abs(item) < 2**63) for item in items)

    own: Mapping[str, Any] = vars(module) if module is not None else {}
    return json.dumps({k: v for k, v in own.items() if not k.startswith("_") and k != "training" and is_plain(v)})


def _ancestors(node: Node, is_boundary: Callable[[Node], bool]) -> set[Node]:
    found: set[Node] = set()
    waiting = list(node.all_input_nodes)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += [] if is_boundary(node) else node.all_input_nodes
    return found


def _refusal(node: Node, problem: str) -> UnsupportedError:
    site = site_of(node)
    return UnsupportedError(f"{problem} ({site.source})" if site.file else problem)


def _items(several: Node, index: int) -> list[Node]:
    return [user for user in several.users if user.args[1] == index]


def _remove_mark(mark: Node) -> None:
    for item in list(mark.users):
        item.replace_all_uses_with(mark.args[0][item.args[1]])
        mark.graph.erase_node(item)
    mark.graph.erase_node(mark)
