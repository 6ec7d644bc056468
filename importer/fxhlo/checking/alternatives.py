"""Ops with more than one right result: the order of equal elements, and the vectors of a factorisation."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import linalg
from torch.fx import Node

from fxhlo.checking.compare import compare
from fxhlo.checking.kinds import packet_of
from fxhlo.checking.replay import Step
from fxhlo_maps import schemas

aten = torch.ops.aten

Results = Mapping[int, torch.Tensor]  # those of an op's results that the graph uses, by position
Arguments = Mapping[str, Any]

# Among equal elements, these may give the position of any.
_ORDERINGS = {aten.topk, aten.sort, aten.argsort, aten.kthvalue, aten.median, aten.nanmedian, aten.mode}


def is_as_right(step: Step, result: Node, ours: Mapping[Node, torch.Tensor], limit: float) -> bool:
    """Whether a result that is not eager's is another right one."""
    packet, position = packet_of(step.node), _position(step, result)
    if packet in _ORDERINGS and has_alternatives(step, result):
        arguments, pair = _arguments(step), (ours[result], step.results[result])
        if position == 0 and packet is aten.topk:
            return not compare(*(each.sort(arguments["dim"]).values for each in pair)).error
        return _picks_equal_elements(arguments, *pair)
    invariants = _INVARIANTS.get(packet, {}).get(position)
    if invariants is None or any(ours[node].shape != x.shape for node, x in step.tensors.items()):
        return False
    arguments = _arguments(step)
    a = next(iter(arguments.values())).to(torch.complex128)
    scale = linalg.matrix_norm(a, keepdim=True).clamp(min=torch.finfo(torch.float64).tiny)
    sides = [{_position(step, node): x.to(a) for node, x in side.items()} for side in (ours, step.tensors)]
    pairs = zip(*(invariants(a, scale, side, arguments) for side in sides))
    return all((mine - eagers).abs().max() <= limit * max(a.shape[-2:]) ** 0.5 for mine, eagers in pairs)


def is_a_basis(step: Step, result: Node) -> bool:
    """A float64 run may choose other signs for these vectors, so it says nothing of their rounding."""
    return _INVARIANTS.get(packet_of(step.node), {}).get(_position(step, result)) not in (None, _eigenvalues)


def has_alternatives(step: Step, result: Node) -> bool:
    packet, position = packet_of(step.node), _position(step, result)
    is_position = packet in _ORDERINGS and (packet is aten.argsort or position == 1)
    is_unordered = packet is aten.topk and not _arguments(step)["sorted"]
    return is_position or is_unordered or position in _INVARIANTS.get(packet, {})


def fix_signs(step: Step) -> None:
    """Turn a float64 run's vectors, in place, to the side that eager's take in the traced dtype.

    Otherwise a free choice would count as rounding, and excuse any result.
    """
    bases = [result for result in step.tensors if is_a_basis(step, result)]
    if not bases:
        return
    arguments = _arguments(step)
    name, matrix = next(iter(arguments.items()))
    eagers = step.node.target(**{**arguments, name: matrix.to(step.node.args[0].meta["val"].dtype)})
    for result in bases:
        vectors, position = step.results[result], _position(step, result)
        along = -1 if position == 2 and "some" not in arguments else -2  # the vectors of Vh are its rows
        vectors.mul_((vectors.conj() * eagers[position]).sum(along, keepdim=True).sgn())


def _position(step: Step, result: Node) -> int:
    return 0 if result is step.node else result.args[1]


def _arguments(step: Step) -> Arguments:
    bound = schemas.bind(step.node.target, step.node.args, step.node.kwargs)
    return {name: step.inputs[value] if isinstance(value, Node) else value for name, value in bound.items()}


def _picks_equal_elements(arguments: Arguments, ours: torch.Tensor, expected: torch.Tensor) -> bool:
    x, axis = arguments["self"], arguments.get("dim", -1)
    if arguments.get("stable") or not x.dim():
        return False
    ours, expected = (each.to(x.device) if each.dim() == x.dim() else each.unsqueeze(axis) for each in (ours, expected))
    is_valid = ((ours >= 0) & (ours < x.shape[axis])).all() and ours.sort(axis).values.diff(dim=axis).all()
    if not is_valid:
        return False
    picked = [x.gather(axis, each) for each in (ours, expected)]
    return not compare(*(each if arguments.get("sorted", True) else each.sort(axis).values for each in picked)).error


# Each of the following gives matrices, with elements of at most about 1, that all right results have in common.


def _hermitian(a: torch.Tensor, scale: torch.Tensor, results: Results, arguments: Arguments) -> Iterator[torch.Tensor]:
    lower = (a if arguments["UPLO"].upper() == "L" else a.mH).tril()
    yield from _diagonalised((lower + lower.tril(-1).mH) / scale, results[1])


def _singular(a: torch.Tensor, scale: torch.Tensor, results: Results, arguments: Arguments) -> Iterator[torch.Tensor]:
    a, u, v = a / scale, results.get(0), results.get(2)
    if v is not None:
        v = v if "some" in arguments else v.mH  # only the old `torch.svd` gives V itself
        yield from _diagonalised(a.mH @ a, v)
    if u is not None:
        yield from _diagonalised(a @ a.mH, u)
    if u is not None and v is not None:
        yield u.mH @ a @ v


def _eigenvalues(a: torch.Tensor, scale: torch.Tensor, results: Results, _: Arguments) -> Iterator[torch.Tensor]:
    distances = (results[0].unsqueeze(-2) - linalg.eigvals(a).unsqueeze(-1)).abs() / scale
    yield distances.sort().values  # the same in any order


def _eigenvectors(a: torch.Tensor, scale: torch.Tensor, results: Results, _: Arguments) -> Iterator[torch.Tensor]:
    vectors = results[1]
    values = results[0] if 0 in results else (vectors.mH @ a @ vectors).diagonal(0, -2, -1)
    yield linalg.vector_norm(vectors, dim=-2)
    yield (a @ vectors - vectors * values.unsqueeze(-2)) / scale


def _diagonalised(a: torch.Tensor, vectors: torch.Tensor) -> Iterator[torch.Tensor]:
    yield vectors.mH @ vectors
    yield vectors.mH @ a @ vectors


# For each op, by position, the results that are right in any sign, phase or order.
_INVARIANTS: dict[Any, dict[int, Callable[..., Iterator[torch.Tensor]]]] = {
    **{op: {1: _hermitian} for op in (aten.linalg_eigh, aten._linalg_eigh)},
    **{op: {0: _singular, 2: _singular} for op in (aten.linalg_svd, aten._linalg_svd, aten.svd)},
    **{op: {0: _eigenvalues, 1: _eigenvectors} for op in (aten.linalg_eig, aten.linalg_eigvals, aten._linalg_eigvals)},
}
