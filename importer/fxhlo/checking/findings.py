"""The rows of a report."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fxhlo.capture import graphs
from fxhlo.checking.compare import Difference, type_text
from fxhlo.checking.replay import Step
from fxhlo.checking.rounding import Verdict

_NODES_SHOWN = 5
_LINES_SHOWN = 12


@dataclass(frozen=True)
class OutputResult:
    """One output, updated state or written input, after one call."""

    name: str
    role: str  # "output", "state" or "input"
    call: int  # 0 for the example, then one for each of `more_inputs`
    type: str
    difference: Difference
    allowed: float | None  # None if it depends on random numbers, so that only its type was compared

    @property
    def label(self) -> str:
        return self.name + {"state": " (state)", "input": " (written input)"}.get(self.role, "")

    @property
    def error(self) -> float:
        return self.difference.error

    @property
    def ok(self) -> bool:
        return self.error <= (self.allowed or 0)


@dataclass(frozen=True, repr=False)
class NodeResult:
    """One FX node, as the divergence finder saw it."""

    node: str
    op: str
    module: str
    file: str
    line: int
    code: str
    fx: str
    inputs: tuple[str, ...]
    results: tuple[str, ...]
    difference: Difference  # of the back end's result from eager's, both computed from eager's inputs
    allowed: float | None  # None where no one value is right, so that only the type was compared
    inherited_error: float  # the largest error among its inputs, with the back end running from the start
    total_error: float  # the error of its result in that run
    at_fault: bool
    random: bool
    inside: tuple[str, ...] = ()  # the branches and loops around it, outermost first

    @property
    def source(self) -> str:
        return f"{self.file}:{self.line}" if self.file else ""

    @property
    def own_error(self) -> float:
        return self.difference.error

    def facts(self) -> dict[str, str]:
        """What a person needs to know, by label."""
        excess = "" if self.difference.mismatch else f", where rounding explains {self.allowed or 0:.1e}"
        facts = {
            "node": " in ".join([self.node, *reversed(self.inside)]),
            "op": self.op,
            "module": self.module or "(top level)",
            "source": self.source or "(not recorded)",
            "": self.code,
            "shapes": f"{', '.join(self.inputs) or '()'} -> {', '.join(self.results)}",
            "own error": f"{self.own_error:.1e} on eager's inputs{excess}",
            "inherited": "" if self.inside else f"{self.inherited_error:.1e} in its inputs",
            "worst": str(self.difference),
        }
        return {label: text for label, text in facts.items() if text}

    def __str__(self) -> str:
        return "\n".join(f"{label:10} {text}" for label, text in self.facts().items())

    def __repr__(self) -> str:
        return f"<{self.node}: {self.op} at {self.source or '?'}, own error {self.own_error:.1e}>"


def node_result(step: Step, verdict: Verdict, **findings: Any) -> NodeResult:
    site = graphs.site_of(step.node)
    return NodeResult(
        **site._asdict(),
        fx=_fx_line(step.node),
        inputs=tuple(type_text(value) for value in step.inputs.values() if isinstance(value, torch.Tensor)),
        results=tuple(map(type_text, step.tensors.values())),
        difference=verdict.difference,
        allowed=verdict.allowed,
        random=step.draws,
        **findings,
    )


def _fx_line(node: Node) -> str:
    def shown(leaf: Any) -> Any:
        is_large = isinstance(leaf, torch.Tensor | GraphModule)
        return _Verbatim("<body>" if isinstance(leaf, GraphModule) else type_text(leaf)) if is_large else leaf

    args, kwargs = graphs.map_leaves(shown, (node.args, node.kwargs))
    arguments = [*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())]
    return f"{node.name} = {graphs.site_of(node).op}({', '.join(arguments)})"


class _Verbatim(str):
    def __repr__(self) -> str:
        return str(self)


@dataclass(frozen=True, repr=False)
class Fault:
    """One distinct thing that the back end gets wrong."""

    kind: str  # "wrong", "refused", "crash" or "hang"
    nodes: tuple[NodeResult, ...]  # the fewest that show it, and then the others that share it
    together: int  # how many of the first nodes show it as they are connected, or 0 if only the whole module does
    message: str = ""  # the back end's own, unless it gave a wrong result
    difference: Difference = field(default_factory=Difference)
    allowed: float | None = None
    precision: str | None = None  # with which `check` would let it pass
    meets_subnormals: bool = False  # among its inputs, or the terms of its sums
    reproducer: Any = None

    def within(self, node: str) -> "Fault":
        return replace(self, nodes=tuple(replace(each, inside=(node, *each.inside)) for each in self.nodes))

    @property
    def ops(self) -> str:
        ops = list(dict.fromkeys(node.op for node in self.nodes[: self.together or 1]))
        return f"{ops[-1]} with {len(ops) - 1} other ops" if len(ops) > 3 else " with ".join(ops) or "the module"

    def headline(self, backend: str) -> str:
        return {
            "wrong": f"{self.ops} on {backend} differs from eager PyTorch",
            "refused": f"{backend} refuses {self.ops}",
            "crash": f"{backend} crashes on {self.ops}",
            "hang": f"{backend} hangs on {self.ops}",
        }[self.kind]

    def facts(self) -> list[tuple[str, str]]:
        """What a person needs to know, by label."""
        shown, others = self.nodes[: self.together or 1][-_NODES_SHOWN:], self.nodes[self.together or 1 :]
        is_own = self.kind == "wrong" and self.together == 1
        facts = [
            (label, text)
            for node in shown
            for label, text in node.facts().items()
            if is_own or label not in ("own error", "inherited", "worst")
        ]
        if self.together > 1:
            facts.append(("together", f"it takes a module of {self.together} nodes to show this"))
        if self.kind == "wrong" and not is_own:
            explained = "" if self.difference.mismatch else f", where rounding explains {self.allowed or 0:.1e}"
            facts += [("error", f"{self.difference.error:.1e}{explained}"), ("worst", str(self.difference))]
        lines = self.message.splitlines()
        if len(lines) > _LINES_SHOWN:
            lines[_LINES_SHOWN // 2 : -_LINES_SHOWN // 2] = ["..."]
        facts += [("" if index else "message", line[:400]) for index, line in enumerate(lines)]
        if others:
            more = f" and {len(others) - _NODES_SHOWN} more" * (len(others) > _NODES_SHOWN)
            facts.append(("also at", ", ".join(node.node for node in others[:_NODES_SHOWN]) + more))
        return facts

    def __str__(self) -> str:
        return "\n".join(f"{label:10} {text}" for label, text in self.facts())

    def __repr__(self) -> str:
        return f"<{self.kind}: {self.ops}, {len(self.nodes)} node{'s' * (len(self.nodes) != 1)}>"
