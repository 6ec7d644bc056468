"""`OpSet`: the StableHLO ops that a compiler has, and the dtypes that it has them for."""

import difflib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import torch
from jax.extend.mlir.dialects import stablehlo

from fxhlo_maps.hlo import DTYPES, TensorType, dtype_name

Ops: TypeAlias = Iterable[str] | Mapping[str, Iterable[torch.dtype | str] | None]

_NAMES = {
    each.OPERATION_NAME.removeprefix("stablehlo.")
    for each in vars(stablehlo).values()
    if hasattr(each, "OPERATION_NAME")
}
_DTYPES = {
    spelling: dtype
    for dtype in DTYPES
    for spelling in (dtype, str(dtype), dtype_name(dtype), TensorType((), dtype).mlir()[len("tensor<") : -1])
}
_IMPLIED = ("return", "func.func", "func.return")  # every module has these


class OpSet(Mapping[str, frozenset[torch.dtype]]):
    """By the op's name, less `stablehlo.`. An op that is given without dtypes has them all."""

    def __init__(self, ops: Ops) -> None:
        if isinstance(ops, str | bytes) or not isinstance(ops, Iterable):
            raise TypeError(
                f'ops is a list of StableHLO ops, such as ["add", "reshape"], or maps them to dtypes; got {ops!r}'
            )
        self._dtypes: dict[str, frozenset[torch.dtype]] = {}
        for given, dtypes in ops.items() if isinstance(ops, Mapping) else ((each, None) for each in ops):
            if (name := _name(given)) not in _IMPLIED:
                self._dtypes[name] = self._dtypes.get(name, frozenset()) | _dtypes(name, dtypes)

    def __getitem__(self, name: str) -> frozenset[torch.dtype]:
        return self._dtypes[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._dtypes)

    def __len__(self) -> int:
        return len(self._dtypes)

    def __repr__(self) -> str:
        return repr(self.listed())

    def listed(self) -> list[str] | dict[str, list[str] | None]:
        """As `ops=` takes it, in plain strings."""
        dtypes = {name: None if len(its) == len(DTYPES) else sorted(map(dtype_name, its)) for name, its in self.items()}
        return dict(sorted(dtypes.items())) if any(dtypes.values()) else sorted(dtypes)

    def has(self, name: str, *dtypes: torch.dtype) -> bool:
        return name in self._dtypes and self._dtypes[name].issuperset(dtypes)


def read_ops(path: str | os.PathLike[str]) -> OpSet:
    """The op set in a file, for `ops=`.

    Spaces, commas or lines part the names, and `#` starts a comment. A line such as `add multiply: f32 i32` also gives
    dtypes. A JSON list or object is read as `ops=` reads a list or a dict.
    """
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
        if text.lstrip().startswith(("[", "{")):
            return OpSet(json.loads(text))
        ops: dict[str, list[Any]] = {}
        for line in text.splitlines():
            names, colon, dtypes = line.partition("#")[0].replace(",", " ").partition(":")
            for name in names.split():
                ops.setdefault(name, []).extend(dtypes.split() if colon else DTYPES)
        return OpSet(ops)
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"{os.fspath(path)}: {error}") from error


def _name(given: Any) -> str:
    if not isinstance(given, str):
        raise TypeError(f'ops names StableHLO ops by strings, such as "add"; got {given!r}')
    name = given.removeprefix("stablehlo.")
    if name not in _NAMES and name not in _IMPLIED:
        near = sorted(each for each in _NAMES if name and each.startswith(name)) or difflib.get_close_matches(
            name, sorted(_NAMES)
        )
        raise ValueError(f"ops: StableHLO has no op {given!r}" + (f"; did you mean {near[0]!r}?" if near else ""))
    return name


def _dtypes(name: str, given: Any) -> frozenset[torch.dtype]:
    if given is None:
        return frozenset(DTYPES)
    dtypes = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not dtypes:
        raise ValueError(f"ops: {name} has no dtypes; leave the op out, or name it alone for all of them")
    for dtype in dtypes:
        if not isinstance(dtype, str | torch.dtype) or dtype not in _DTYPES:
            raise ValueError(f'ops: {name} has the dtype {dtype!r}; expected one such as "float32" or "f32"')
    return frozenset(map(_DTYPES.__getitem__, dtypes))
