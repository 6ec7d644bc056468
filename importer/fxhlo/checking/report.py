"""What a check found."""

from dataclasses import dataclass

from fxhlo.checking.compare import Difference


@dataclass(frozen=True)
class Output:
    name: str
    role: str
    call: int
    type: str
    difference: Difference
    ok: bool


@dataclass(frozen=True)
class Report:
    outputs: tuple[Output, ...]
    first_divergence: None = None

    @property
    def ok(self) -> bool:
        return all(output.ok for output in self.outputs)

    def __str__(self) -> str:
        rows = [
            f"  {'ok  ' if each.ok else 'FAIL'} call {each.call + 1}  {each.name}  {each.type}  "
            f"error {each.difference.error:.1e}" + ("" if each.ok else f"  {each.difference}")
            for each in self.outputs
        ]
        return "\n".join(["PASS" if self.ok else "FAIL", *rows])
