"""Short texts that are equal where two traces have made the same thing."""

import hashlib
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fxhlo.adapters import torch_internals as internals
from fxhlo.adapters.storage import storage_identity
from fxhlo.capture import Captured
from fxhlo.capture.graphs import attribute, leaves, map_leaves, placeholders
from fxhlo.python_state.snapshot import is_dense
from fxhlo.signature import Role
from fxhlo_maps import schemas
from fxhlo_maps.hlo import sizes

_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device)


class Gists:
    """A tensor goes by the ops that have made its memory and written to it. Sizes are those of the example."""

    def __init__(self, captured: Captured) -> None:
        self._examples, self._nodes, self._memories = captured.facts.examples, dict[Node, str](), dict[int, str]()
        for node, source in zip(placeholders(captured.graph), captured.sources):
            self._nodes[node] = self.of(source.example) if source.role is Role.CONSTANT else source.name
        for node in (node for node in captured.graph.nodes if node.op != "placeholder"):
            call = attribute(node) if node.op == "get_attr" else (str(node.target), node.args, node.kwargs)
            value = node.meta.get("val")
            text = self.of(value if isinstance(value, internals.SYMBOLIC) and value.node.hint is not None else call)
            self._nodes[node] = text = _digest(text.encode())
            for x in (x for x in leaves(value) if type(x) is internals.FakeTensor and is_dense(x)):
                if (memory := storage_identity(x)) not in self._memories or schemas.writes(node.target):
                    self._memories[memory] = text
        self.whole = _digest("".join(text for node, text in self._nodes.items() if node.op != "placeholder").encode())

    def of(self, value: Any) -> str:
        return repr(map_leaves(self._of_leaf, value))

    def _of_leaf(self, x: Any) -> Any:
        if isinstance(x, Node):
            return self._nodes[x]
        if type(x) is internals.FakeTensor:
            return self._memories.get(storage_identity(x)) if is_dense(x) else None, self.of([*x.shape])
        if is_dense(x) and not x.is_meta:
            return _digest(x.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes())
        if sizes.is_symbolic(size := internals.expression(x)):
            return sizes.substituted(size, self._examples)
        if isinstance(x, set | frozenset):
            return sorted(map(self.of, x))
        return size if isinstance(size, _PLAIN) else x.code if isinstance(x, GraphModule) else type(x).__name__


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
