"""The private parts of torch that show which questions a trace asks about sizes."""

import contextlib
import contextvars
import functools
import itertools
import sys
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Protocol

import sympy
import torch
from torch._guards import TracingContext
from torch.fx.experimental import sym_node, symbolic_shapes
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from fxhlo.adapters.patching import intercepted

# Those whose result sympy or torch simplifies by the signs of the operands, and those that combine their truths.
_OPERATIONS = {
    name: sym_node.magic_methods[name.removesuffix("_")]
    for name in "eq ne lt le gt ge sym_min sym_max mod abs and_ or_ sym_not".split()
}
_PLUMBING = {torch.__file__, sym_node.__file__, symbolic_shapes.__file__, __file__, intercepted.__code__.co_filename}
_BUILTINS = {"_tensor_min_max", "_tensor_min_max.<locals>.<lambda>"}  # export's own `min` and `max`
_OF_STRIDES = {
    torch._prims_common.check_contiguous_sizes_strides.__code__,
    *torch._prims_common.compute_elementwise_output_logical_to_physical_perm.__code__.co_consts,  # `should_swap`
}
_choosing = contextvars.ContextVar("choosing", default=False)
_DYNAMO = {"SymNodeVariable.evaluate_expr", "run_node"}


class Listener(Protocol):
    def computed(self, frame: FrameType, operation: Callable[..., Any], operands: Any, result: SymNode) -> None:
        """`operation` makes the result's expression from those of the operands."""

    def decided(self, frame: FrameType, question: SymNode, has_default: bool) -> None:
        """The answer is the question's hint. With `has_default`, the asker has a path that serves for either."""

    def needs_guard(self, frame: FrameType, has_default: bool) -> bool:
        """Whether the results could depend on this asker's answer, and not only their strides."""

    def laid_out(self, question: SymNode) -> None:
        """Torch has asked something only to choose strides. The answer is the hint, and torch keeps no guard on it."""

    def guarded(self, numbers: range) -> None:
        """Torch has just made these guards."""


@contextlib.contextmanager
def listening(listener: Listener, models_env: Any = None) -> Iterator[None]:
    """To Python code. What torch's C++ asks, it asks to choose strides or to take a shortcut.

    `laid_out` and `guarded` are heard only of `models_env`, in which a model is being traced.
    """

    def compute(operation: Callable[..., Any], original: Callable[..., SymNode], *operands: SymNode) -> SymNode:
        result = original(*operands)
        if frame := _asker():
            listener.computed(frame, operation, operands, result)
        return result

    def decide(original: Any, env: ShapeEnv, node: SymNode, size_oblivious: bool = False, **default: Any) -> Any:
        frame, has_default = _asker(), size_oblivious or default.get("fallback_value") is not None
        if _is_about_one(node, has_default) and not (frame and listener.needs_guard(frame, has_default)):
            return bool(node.hint)
        is_about_strides = (frame and frame.f_code in _OF_STRIDES) or (_choosing.get() and not _is_a_check(node))
        if env is models_env and is_about_strides and _is_open(env, node):
            listener.laid_out(node)
            return bool(node.hint)
        before, answer = len(env.guards), original(env, node, size_oblivious, **default)
        if env is models_env and len(env.guards) > before:
            listener.guarded(range(before, len(env.guards)))
        if frame:
            listener.decided(frame, node, has_default)
        return answer

    with contextlib.ExitStack() as undo:
        for name, operation in _OPERATIONS.items():
            undo.enter_context(intercepted(SymNode, f"_{name}", functools.partial(compute, operation)))
        undo.enter_context(intercepted(ShapeEnv, "evaluate_sym_node", decide))
        # Torch's errors name the innermost frame that is not in one of these.
        undo.enter_context(intercepted(symbolic_shapes, "uninteresting_files", lambda own: own() | _PLUMBING))
        yield


def _is_about_one(question: SymNode, has_default: bool) -> bool:
    """Whether it only finds that a size such as `n - 1` is not 1. Of `n` itself, torch takes that for granted."""
    test = question.expr
    if question.hint is None or not isinstance(test, sympy.Rel):
        return False
    holds = test if question.hint else test.negated
    general = [(sympy.Ne, 1), *([(sympy.Gt, 1), (sympy.Ge, 2)] if has_default else [])]
    return (type(holds), holds.rhs) in general and not holds.lhs.is_Symbol


def view_or_copy(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls one that chooses between the two. Apart from its checks, all that it asks is about strides."""
    token = _choosing.set(True)
    try:
        return function(*args, **kwargs)
    finally:
        _choosing.reset(token)


def _is_a_check(question: SymNode) -> bool:
    """Of what an op requires, or of whether there are no elements."""
    callers = itertools.islice(traceback.walk_stack(sys._getframe()), 8)
    return getattr(question.expr, "rhs", 0) == 0 or any(each.f_code.co_name == "expect_true" for each, _ in callers)


def _is_open(env: ShapeEnv, question: SymNode) -> bool:
    """Whether only the example could answer it."""
    return question.hint is not None and env._maybe_evaluate_static(question.expr) is None


def _asker() -> FrameType | None:
    """C++ has no frame, and calls a `SymNode` where Python calls a `SymInt`."""
    frame = entry = sys._getframe()
    while frame.f_back:
        code = frame.f_code
        if code.co_filename in _PLUMBING or code.co_qualname in _BUILTINS:
            entry = frame
        elif not (entry.f_code.co_name in ("sym_max", "sym_min") and "torch_function" in code.co_name):
            break
        frame = frame.f_back
    return None if entry.f_code.co_qualname.startswith("SymNode.") else frame


def is_torchs_decomposition(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(("torch._decomp", "torch._refs"))


def line_in_body(frame: FrameType) -> str | None:
    """Where Dynamo is, if this frame is its interpreting the body of a branch or a loop, over symbols of its own."""
    if frame.f_code.co_qualname not in _DYNAMO:
        return None
    return "".join(f"{each.filename}:{each.lineno}" for each in TracingContext.extract_stack()[-1:])


def is_bodys_guard(frame: FrameType) -> bool:
    """Whether this is Dynamo, testing the sizes that a body is given."""
    return frame.f_code.co_qualname.startswith("___make_guard_fn")


def example(env: ShapeEnv, symbol: sympy.Symbol) -> int:
    return int(env.backed_var_to_val[symbol])


def typical_values(env: ShapeEnv, symbol: sympy.Symbol) -> set[int]:
    """A size's value in the example, and the ends of its range. There are none for a size that comes from data."""
    if symbol not in env.backed_var_to_val or not symbol.is_integer:
        return set()
    span = env.var_to_range[symbol]
    return {int(value) for value in (env.backed_var_to_val[symbol], span.lower, span.upper) if value.is_Integer}


def replaced(env: ShapeEnv, symbol: sympy.Symbol) -> sympy.Expr:
    """What the trace has found a symbol to be equal to, or else the symbol."""
    return env.replace(symbol)
