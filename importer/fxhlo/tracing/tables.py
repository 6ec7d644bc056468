"""An input that is a table of sizes, such as the grid of each image, can be traced as the example's, with one check.

Its numbers start as symbols. They are the example's once Python needs one, a shape multiplies two, paths do not join,
or the trace fails. So are the whole numbers that a model keeps in buffers, such as a stride, which count as one table.
"""

from collections.abc import Iterable
from typing import Any

import sympy
import torch
from torch.fx import Node

from fxhlo.adapters import storage, tracing
from fxhlo.capture import Source, locations
from fxhlo.capture.graphs import result_type
from fxhlo.signature import Role
from fxhlo.tracing.plan import Plan

SETTINGS = ""  # the name of that table
_INTEGERS = (torch.int32, torch.int64)
_MOST_COLUMNS = 4  # more are rather ids, or a mask


def is_setting(source: Source) -> bool:
    x = source.example
    return (
        source.role is Role.BUFFER and type(x) is torch.Tensor and x.dtype in _INTEGERS and not (x.dim() or x.is_meta)
    )


class Tables:
    def __init__(self, plan: Plan, sources: dict[Node, Source]) -> None:
        self._plan, self._sources = plan, sources
        self._inputs: dict[Node, frozenset[str] | None] = {}  # those that arithmetic alone makes each node from
        self._read: dict[sympy.Symbol, frozenset[str]] = {}
        self._lent: dict[int, str] = {}  # by storage

    def note(self, node: Node, symbols: Iterable[sympy.Symbol]) -> None:
        """For each node in turn, with the numbers that it reads from data."""
        value, made_from = node.meta["val"], [*map(self._made_from, node.all_input_nodes)]
        is_count = getattr(value, "dtype", None) != torch.bool and not isinstance(value, torch.SymBool)
        names = frozenset[str]().union(*filter(None, made_from)) if is_count and None not in made_from else None
        self._inputs[node] = names
        if names and (read := dict.fromkeys(symbols, names)):
            self._read |= read
            self._plan.read_tables |= dict.fromkeys(names - self._plan.read_tables.keys(), locations.users_line())
            if self._plan.known_tables - {SETTINGS}:  # the module holds for few calls as it is
                self._plan.know({*names})
        for size in result_type(node).shape if self._read and isinstance(value, torch.Tensor) else ():
            for product in size.atoms(sympy.Mul) if isinstance(size, sympy.Basic) else ():
                if sum(not factor.free_symbols.isdisjoint(self._read) for factor in product.args) > 1:
                    self.need(product)

    def _made_from(self, node: Node) -> frozenset[str] | None:
        if (source := self._sources.get(node)) is None:
            return self._inputs.get(node)
        value = node.meta["val"]
        if is_setting(source):
            is_open = SETTINGS not in self._plan.known_tables and source.name not in self._plan.written_tables
            return frozenset([SETTINGS]) if is_open else None
        is_table = source.is_input and getattr(value, "dtype", None) in _INTEGERS and value.dim() == 2
        is_table = is_table and isinstance(value.shape[1], int) and value.shape[1] <= _MOST_COLUMNS
        return frozenset([source.name]) if is_table and source.name not in self._plan.written_tables else None

    def need(self, size: sympy.Basic) -> None:
        """Starts the trace again, if this number is from a table."""
        if names := {name for symbol in size.free_symbols for name in self._read.get(symbol, ())}:
            self._plan.know(names)

    def lend(self, name: str, example: torch.Tensor) -> Any:
        """A constant, for the model to get in the place of this input."""
        with tracing.in_eager():
            numbers = example.tolist()
        constant = torch.tensor(numbers, dtype=example.dtype, device=example.device).view(example.shape)
        self._lent[storage.storage_identity(constant)] = name
        return constant

    def note_write(self, memory: int) -> None:
        if memory in self._lent:  # the caller's tensor would miss it
            self._plan.forget(self._lent[memory])
