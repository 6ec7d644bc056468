"""The options of one import, which the passes and the lowering read."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, Self

import torch

from fxhlo_maps import schemas
from fxhlo_maps.calling import Rule
from fxhlo_maps.hlo.dtypes import NARROWER
from fxhlo_maps.schemas import Op
from fxhlo_maps.targets import TARGETS, OpSet, Target
from fxhlo_maps.targets.op_set import Ops

_CHOICES = {"weights": ("arguments", "constants"), "quantization": ("arithmetic", "types")}
_NO_TARGET = Target()


@dataclass(frozen=True)
class Options:
    weights: Literal["arguments", "constants"] | None = None  # None leaves it to the target
    decompositions: Mapping[Op, Callable[..., Any]] = field(default_factory=dict)
    rules: Mapping[Op, Callable[..., Any]] = field(default_factory=dict)
    checks: bool | None = None  # None checks our own calls, and leaves the module as it is
    composites: Sequence[Any] = ()
    custom_calls: Sequence[Op] = ()
    quantization: Literal["arithmetic", "types"] | None = None
    ops: Ops | None = None  # an `OpSet`, once it is checked
    layout: Literal["nchw", "nhwc"] | None = None
    target: Target | str | None = None
    device: Any = None
    backend: Any = None
    cache: str | os.PathLike[str] | None = None

    def __new__(cls, **given: Any) -> Self:
        known = [each.name for each in fields(cls)]
        if unknown := given.keys() - set(known):
            raise TypeError(f"there is no option {min(unknown)}; the options are {', '.join(sorted(known))}")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        if self.backend is not None and self.device is not None:
            raise ValueError("give either backend or device, not both")
        if not (isinstance(self.target, Target | None) or (isinstance(self.target, str) and self.target in TARGETS)):
            raise ValueError(f"target must be a fxhlo.Target or one of {', '.join(TARGETS)}, not {self.target!r}")
        for name, choices in _CHOICES.items():
            if (choice := self._chosen(name)) not in choices:
                raise ValueError(f'{name} must be "{choices[0]}" or "{choices[1]}", not {choice!r}')
            object.__setattr__(self, name, choice)
        ops, layout = (self._chosen(name) for name in ("ops", "layout"))
        if layout not in (None, "nchw", "nhwc"):
            raise ValueError(f'layout must be "nchw" or "nhwc", not {layout!r}')
        object.__setattr__(self, "ops", None if ops is None else OpSet(ops))
        object.__setattr__(self, "layout", layout)
        _check_tables(self)
        _check_tables(self.bundle)
        if not (isinstance(passes := self.bundle.passes, Sequence) and all(map(callable, passes))):
            raise TypeError(f"passes is a list of functions of a graph; got {passes!r}")

    def _chosen(self, name: str) -> Any:
        return getattr(self.bundle, name) if getattr(self, name) is None else getattr(self, name)

    @property
    def bundle(self) -> Target:
        """The target, whether it was given by name, as itself or not at all."""
        return TARGETS[self.target] if isinstance(self.target, str) else self.target or _NO_TARGET

    @property
    def op_set(self) -> OpSet | None:
        """Less the dtypes that the target lacks altogether."""
        if self.ops is None:
            return None
        lacking = NARROWER.keys() if self.bundle.narrow else ()
        return OpSet({name: kept for name, dtypes in OpSet(self.ops).items() if (kept := dtypes.difference(lacking))})

    def named_ops(self) -> set[Op]:
        """Every overload that an option or the target says something about."""
        tables = ("decompositions", "rules", "composites", "custom_calls")
        entries = [entry for given in (self, self.bundle) for table in tables for entry in getattr(given, table)]
        return {op for entry in entries if not isinstance(entry, type) for op in schemas.overloads(entry)}


def rule(*, promote: str = "", widen: str = "") -> Callable[[Callable[..., Any]], Rule]:
    """Decorate a function for `rules=`, to have some of its parameters converted first. It registers nothing.

    `promote` names those that take the result's dtype, be they tensors or numbers. `widen` names those that then go
    from float16 or bfloat16 to float32; the results are narrowed again.
    """

    def decorate(function: Callable[..., Any]) -> Rule:
        made = Rule(function, promote=promote.split(), widen=widen.split())
        if unknown := {*made.promote, *made.widen} - made.names:
            raise ValueError(f"{function.__name__} has no parameter {min(unknown)}")
        return made

    return decorate


def _check_tables(given: Options | Target) -> None:
    for name in ("decompositions", "rules"):
        table, expected = getattr(given, name), f"{name} maps ops, such as torch.ops.aten.sin, to functions"
        if not isinstance(table, Mapping):
            raise TypeError(f"{expected}; got {table!r}")
        for op, function in table.items():
            if not (schemas.can_be_in_graph(op) and callable(function)):
                raise TypeError(f"{expected}; got {op!r}: {function!r}")
            if name == "rules" and any(map(schemas.writes, schemas.overloads(op))):
                raise ValueError(f"rules: {op} writes to an argument, so it can only be given a decomposition")
    for name, kinds in (("composites", "ops and module classes"), ("custom_calls", "ops")):
        entries = getattr(given, name)
        if not isinstance(entries, list | tuple | set | frozenset):
            raise TypeError(f"{name} is a list of {kinds}; got {entries!r}")
        for entry in entries:
            if name == "composites" and isinstance(entry, type) and issubclass(entry, torch.nn.Module):
                continue
            if not all(map(schemas.has_schema, schemas.overloads(entry))):
                raise TypeError(f"{name} lists {kinds}, such as torch.ops.aten.gelu; got {entry!r}")
            if any(map(schemas.writes, schemas.overloads(entry))):
                raise ValueError(f"{name}: {entry} writes to an argument; name the op that returns its result instead")
