"""`einsum`, kept whole: `dot_general`, transposes and sums, and never a reshape."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

import opt_einsum
import torch

from fxhlo_maps import hlo
from fxhlo_maps.hlo import Value
from fxhlo_maps.hlo.products import Setting
from fxhlo_maps.registry import rule

aten = torch.ops.aten

# A letter, or for the axes of an ellipsis their position from the right, which is how they broadcast.
Label = str | int
_TYPICAL_SIZE = 128  # stands for a dynamic size when choosing the order of products


class _Term(NamedTuple):
    value: Value
    labels: list[Label]


@rule(aten.einsum, promote="operands")
def einsum(equation: str, operands: list[Value], *, path: list[int] | None) -> Value:
    labels, output = parse(equation, [operand.rank for operand in operands])
    terms = [_diagonal(_Term(*pair)) for pair in zip(operands, labels)]
    stretched = {label for term in terms for label, size in zip(term.labels, term.value.shape) if size != 1}
    # An axis of size 1 that broadcasts is the same as no axis, and summing removes it without a reshape.
    terms = [
        _summed(term, {each for each, n in zip(term.labels, term.value.shape) if n == 1} & stretched) for term in terms
    ]
    for pair in zip(path[0::2], path[1::2]) if path else _order(terms, output):
        second, first = (terms.pop(position) for position in sorted(pair, reverse=True))
        terms.append(_product(first, second, {*output, *(label for term in terms for label in term.labels)}))
    result = _summed(terms[0], set(terms[0].labels) - set(output))
    return hlo.transpose(result.value, map(result.labels.index, output))


def parse(equation: str, ranks: Sequence[int]) -> tuple[list[list[Label]], list[Label]]:
    inputs, arrow, output = "".join(equation.split()).partition("->")
    terms = inputs.split(",")
    hidden = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks)]
    if not arrow:
        output = "..." + "".join(sorted(letter for letter, n in Counter(inputs).items() if n == 1 and letter.isalpha()))

    def labels(term: str, count: int) -> list[Label]:
        before, ellipsis, after = term.partition("...")
        return [*before, *(range(-count, 0) if ellipsis else ()), *after]

    return list(map(labels, terms, hidden)), labels(output, max(hidden))


def _sum(term: _Term, axes: Sequence[int]) -> _Term:
    total = hlo.reduce_sum(hlo.widen(term.value), axes).to(term.value.dtype) if axes else term.value
    return _Term(total, [label for axis, label in enumerate(term.labels) if axis not in axes])


def _summed(term: _Term, labels: Collection[Label]) -> _Term:
    return _sum(term, [axis for axis, label in enumerate(term.labels) if label in labels])


def _diagonal(term: _Term) -> _Term:
    """Keep one axis for a repeated label, by zeroing what lies off the diagonal and summing over the others."""
    x, repeats = term.value, [axis for axis, label in enumerate(term.labels) if term.labels.index(label) != axis]
    for axis in repeats:
        x = hlo.select(hlo.iota(x.shape, axis) == hlo.iota(x.shape, term.labels.index(term.labels[axis])), x, 0)
    return _sum(_Term(x, term.labels), repeats)


def _product(a: _Term, b: _Term, needed: set[Label]) -> _Term:
    a, b = _summed(a, set(a.labels) - needed - set(b.labels)), _summed(b, set(b.labels) - needed - set(a.labels))
    shared = [label for label in a.labels if label in b.labels]
    batch, contracted = [each for each in shared if each in needed], [each for each in shared if each not in needed]

    def axes(labels: list[Label]) -> tuple[list[int], list[int]]:
        return [a.labels.index(label) for label in labels], [b.labels.index(label) for label in labels]

    dtype = a.value.dtype
    setting: Setting = "matmul" if contracted else None  # with nothing to sum, eager multiplies element by element
    product = hlo.dot_general(a.value, b.value, axes(contracted), axes(batch), hlo.widened(dtype), setting).to(dtype)
    return _Term(product, [*batch, *(label for label in (*a.labels, *b.labels) if label not in shared)])


def _order(terms: Sequence[_Term], output: Sequence[Label]) -> list[tuple[int, ...]]:
    """The pairs to multiply, each by its positions in a list from which they are taken and to which the result goes."""
    if len(terms) <= 2:
        return [(0, 1)] * (len(terms) - 1)
    lengths = {
        label: max(size, 1) if isinstance(size, int) else _TYPICAL_SIZE
        for term in terms
        for label, size in zip(term.labels, term.value.shape)
    }
    letters = {label: opt_einsum.get_symbol(index) for index, label in enumerate(lengths)}
    inputs = [frozenset(map(letters.__getitem__, term.labels)) for term in terms]
    kept = frozenset(map(letters.__getitem__, output))
    steps = opt_einsum.paths.greedy(inputs, kept, {letters[label]: size for label, size in lengths.items()})
    return list(steps)
