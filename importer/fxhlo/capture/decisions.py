"""Notes the decisions of a trace that rest on a dynamic size being at least 2.

Torch takes that for granted, so it guards neither `if n > 1` nor `n == 0`, and sympy turns `max(n, 1)` into `n`. Here
each such step is repeated over symbols that assume nothing, and kept as a guard if a size of 0 or 1 can make it false.
"""

import contextlib
import itertools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import sympy
import torch

from fxhlo.adapters import shape_env
from fxhlo.adapters.patching import intercepted
from fxhlo.adapters.torch_internals import FakeTensor, expression
from fxhlo.capture import conditions, locations
from fxhlo.signature import size_symbol
from fxhlo.signature.guards import fails
from fxhlo_maps import decompositions
from fxhlo_maps.hlo import sizes
from fxhlo_maps.hlo.builder import Guard

_MOST_SYMBOLS_TRIED = 4
_COPIES = frozenset(("contiguous", "reshape", "clone"))


def unsigned(size: Any) -> Any:
    """The same size or condition, over symbols of which sympy knows no sign."""
    return sympy.sympify(sizes.substituted(size, {each: size_symbol(each.name) for each in sizes.symbols_in(size)}))


class Decisions:
    """Those of the model, and those of a decomposition that has no general path."""

    def __init__(self, of_decompositions: bool = False) -> None:
        self._of_decompositions = of_decompositions
        self._is_deaf = False
        self._reasons: dict[sympy.Basic, str] = {}
        self._symbols: dict[sympy.Symbol, tuple[Any, sympy.Symbol]] = {}  # torch's own, each in its environment
        # By the id of a result: the result, its exact expression, and when it may be other than in the example.
        self._results: dict[int, tuple[Any, sympy.Basic, Any]] = {}
        self._in_bodies: list[tuple[sympy.Basic, dict[sympy.Symbol, int], str]] = []
        self._given_to_bodies: dict[int, set[sympy.Expr]] = {}  # by their size in the example
        self._doubts: dict[sympy.Basic, bool] = {}
        self._layouts: dict[sympy.Basic, str] = {}
        self.guard_lines: dict[int, str] = {}  # by the number of torch's guard

    @contextlib.contextmanager
    def watching(self, models_env: Any = None) -> Iterator[None]:
        with shape_env.listening(self, models_env), intercepted(FakeTensor, "is_contiguous", self._is_contiguous):
            yield

    def _is_contiguous(self, original: Any, x: FakeTensor, *args: Any, **kwargs: Any) -> bool:
        """An axis of size 1 may have any stride. Code that goes on to make a tensor contiguous is right either way."""
        answer, caller = original(x, *args, **kwargs), sys._getframe(2)
        if (
            not answer
            and locations.is_users_file(caller.f_code.co_filename)
            and _COPIES.isdisjoint(caller.f_code.co_names)
        ):
            for size in (size for size in x.shape if isinstance(size, torch.SymInt) and size.node.hint is not None):
                self._note(self._unsigned(size.node) > 1, caller)
        return answer

    @contextlib.contextmanager
    def ignoring(self) -> Iterator[None]:
        was_deaf, self._is_deaf = self._is_deaf, True
        try:
            yield
        finally:
            self._is_deaf = was_deaf

    def taken(self) -> list[Guard]:
        """Since the last call of this. Their symbols are `unsigned`."""
        for condition, examples, line in self._in_bodies:  # a body's symbol is known only by its size in the example
            for outer in itertools.product(
                *(sorted(self._given_to_bodies.get(n, ()), key=str) for n in examples.values())
            ):
                self._reasons.setdefault(sizes.substituted(condition, dict(zip(examples, outer))), line)
        guards = self._as_guards(self._reasons)
        self._reasons, self._results, self._in_bodies = {}, {}, []
        return [guard for guard in guards if self.is_in_doubt(guard.condition)]

    def layouts(self) -> list[Guard]:
        """The conditions under which each tensor has the strides that the trace gave it."""
        return self._as_guards(self._layouts)

    def _as_guards(self, lines: dict[sympy.Basic, str]) -> list[Guard]:
        equal = {own: unsigned(shape_env.replaced(*torchs)) for own, torchs in self._symbols.items()}
        return [Guard(sizes.substituted(each, equal), os.path.basename(line)) for each, line in lines.items()]

    def laid_out(self, question: Any) -> None:
        if (condition := _gives(self._unsigned(question), bool(question.hint))) not in self._layouts:
            self._layouts[condition] = locations.users_line()

    def guarded(self, numbers: range) -> None:
        self.guard_lines |= dict.fromkeys(numbers, os.path.basename(locations.users_line()))

    def is_in_doubt(self, condition: Any) -> bool:
        """Whether it is false where some size is 0 or 1, and the others are as in the example or at their limits."""
        if condition not in self._doubts:
            symbols = list(sizes.symbols_in(condition))
            typical = [shape_env.typical_values(*self._symbols[s]) if s in self._symbols else {2} for s in symbols]
            points = (each for each in itertools.product(*({0, 1} | each for each in typical)) if {0, 1} & {*each})
            self._doubts[condition] = all(typical) and (
                len(symbols) > _MOST_SYMBOLS_TRIED or any(fails(condition, dict(zip(symbols, p))) for p in points)
            )
        return self._doubts[condition]

    def computed(self, frame: FrameType, operation: Callable[..., Any], operands: Sequence[Any], result: Any) -> None:
        if shape_env.is_bodys_guard(frame):
            for operand in (operand for operand in operands if operand.expr.free_symbols):
                self._given_to_bodies.setdefault(operand.hint, set()).add(self._unsigned(operand))
            return
        if not self._counts(frame) or result.hint is None:
            return
        exact, traced = operation(*map(self._exact, operands)), self._unsigned(result)
        is_models = _is_models(frame)
        excuse = self._excuse(frame, exact, result.hint) if is_models and result.is_bool() else False
        self._results[id(result)] = result, exact, excuse
        # What sympy has simplified is settled already, whether or not the model goes on to ask about it.
        if is_models and exact != traced and not result.is_bool():
            self._note(sympy.Eq(exact, traced), frame)
        elif is_models and exact != traced and not traced.free_symbols:
            self.decided(frame, result, has_default=False)

    def decided(self, frame: FrameType, question: Any, has_default: bool) -> None:
        if not shape_env.is_bodys_guard(frame) and question.hint is not None and self.needs_guard(frame, has_default):
            excuse = self._results[id(question)][2] if id(question) in self._results else False
            self._note(sympy.Or(_gives(self._exact(question), question.hint), excuse), frame)

    def needs_guard(self, frame: FrameType, has_default: bool) -> bool:
        return self._counts(frame) and (_is_models(frame) or not has_default)

    def _counts(self, frame: FrameType) -> bool:
        return not self._is_deaf and (_is_models(frame) or (self._of_decompositions and _is_decomposition(frame)))

    def _excuse(self, frame: FrameType, comparison: sympy.Basic, answer: bool) -> Any:
        """The condition under which the other answer would have led to the same results."""
        if not self.is_in_doubt(_gives(comparison, answer)):
            return False
        with self.ignoring():
            if conditions.is_overruled(frame):
                return True
            tensors = conditions.broadcast_under(frame) if answer else None
        if tensors is None or tensors[0].dim() != tensors[1].dim():
            return False
        old, new = ([unsigned(expression(size)) for size in tensor.shape] for tensor in tensors)
        return sympy.And(*map(sympy.Eq, old, new))

    def _note(self, condition: sympy.Basic, frame: FrameType) -> None:
        if not self.is_in_doubt(condition):
            return
        if (line := shape_env.line_in_body(frame)) is not None:
            examples = {symbol: shape_env.example(*self._symbols[symbol]) for symbol in condition.free_symbols}
            self._in_bodies.append((condition, examples, line))
        elif condition not in self._reasons:
            self._reasons[condition] = locations.users_line(frame)

    def _exact(self, number: Any) -> sympy.Basic:
        return self._results[id(number)][1] if id(number) in self._results else self._unsigned(number)

    def _unsigned(self, number: Any) -> sympy.Basic:
        for symbol in sizes.symbols_in(number.expr):
            self._symbols[size_symbol(symbol.name)] = number.shape_env, symbol
        # Torch's `Mod` is for operands that it knows to be positive. The module computes Python's.
        return unsigned(number.expr).replace(sizes.TORCH_FUNCTIONS["Mod"], sizes.modulo)


def _is_models(frame: FrameType) -> bool:
    """Torch's own layers give the same results on every path, unless they raise."""
    if locations.is_users_file(frame.f_code.co_filename) or shape_env.line_in_body(frame) is not None:
        return True
    return locations.is_models(frame) and conditions.may_raise(frame)


def _is_decomposition(frame: FrameType) -> bool:
    is_ours = str(frame.f_globals.get("__name__")).startswith(decompositions.__name__)
    return is_ours or shape_env.is_torchs_decomposition(frame)


def _gives(question: sympy.Basic, answer: Any) -> sympy.Basic:
    return (question if answer else sympy.Not(question)) if isinstance(answer, bool) else sympy.Eq(question, answer)
