"""The rows of a report."""

from dataclasses import dataclass

from fxhlo.checking.compare import Difference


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
