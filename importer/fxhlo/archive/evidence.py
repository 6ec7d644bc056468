"""What a sample carries so that a run of it can be judged without the model, and its place in a folder."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fxhlo.archive import tensors
from fxhlo.archive.trees import DTYPES
from fxhlo_maps.hlo import dtype_name

TENSORS = "sample_evidence.safetensors"


class Claim(NamedTuple):
    """One result as eager gives it, and the worst and the mean error that rounding explains."""

    name: str
    role: str  # "output", "state", "input" or "node"
    expected: torch.Tensor
    allowance: tuple[float, float]
    alternative: torch.Tensor | None = None  # as right, after a tie or a free choice of sign


class Witness(NamedTuple):
    """A static module of nodes in which a fault would not show in the outputs, with a claim for each result."""

    module: bytes
    arguments: list[torch.Tensor | str]  # a name is that of a weight
    claims: list[Claim]


class Evidence(NamedTuple):
    claims: list[Claim]
    witnesses: list[Witness]


def write(folder: Path, evidence: Evidence) -> dict[str, Any]:
    """Gives the manifest's part."""
    stored: dict[str, torch.Tensor] = {}

    def keep(tensor: torch.Tensor | None) -> dict[str, str] | None:
        if tensor is None:
            return None
        stored[key := str(len(stored))] = tensor
        return {"tensor": key, "dtype": dtype_name(tensor.dtype)}

    def claims(given: list[Claim]) -> list[dict[str, Any]]:
        return [
            each._asdict() | {"expected": keep(each.expected), "alternative": keep(each.alternative)} for each in given
        ]

    witnesses = []
    for number, witness in enumerate(evidence.witnesses):
        (folder / (file := f"sample_witness_{number}.mlirbc")).write_bytes(witness.module)
        arguments = [each if isinstance(each, str) else keep(each) for each in witness.arguments]
        witnesses.append({"module": file, "arguments": arguments, "claims": claims(witness.claims)})
    contents = {"claims": claims(evidence.claims), "witnesses": witnesses}
    tensors.write(folder / TENSORS, stored)
    return contents


def read(paths: Mapping[str, Path], contents: Mapping[str, Any], is_weight: Callable[[str], bool]) -> Evidence:
    stored = tensors.read(paths[TENSORS], {})

    def tensor(entry: Any) -> Any:
        return entry and tensors.with_dtype(stored[entry["tensor"]], DTYPES[entry["dtype"]])

    def claim(name: str, role: str, expected: Any, allowance: Any, alternative: Any) -> Claim:
        worst, mean = map(float, allowance)
        return Claim(str(name), str(role), tensor(expected), (worst, mean), tensor(alternative))

    def witness(module: str, arguments: Any, claims: Any) -> Witness:
        given = [each if isinstance(each, str) and is_weight(each) else tensor(each) for each in arguments]
        return Witness(paths[module].read_bytes(), given, [claim(**each) for each in claims])

    return Evidence([claim(**each) for each in contents["claims"]], [witness(**each) for each in contents["witnesses"]])
