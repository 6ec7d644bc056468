"""Reads the source of the decision that a running model is about to take, to see whether the answer matters."""

import ast
import contextlib
import dis
import functools
import io
import itertools
import linecache
import warnings
from types import FrameType
from typing import Any, NamedTuple

import torch

from fxhlo.capture.graphs import leaves

_BROADCASTS = {"expand", "expand_as", "broadcast_to", "repeat"}
_REPORTS = (print, warnings.warn, torch.save)
_REPORTERS = {"logging", "loguru", "tqdm", "wandb", "tensorboardX"}
_SUMMARIES = {"len", "sum", "min", "max", "mean", "std", "norm", "item", "float", "int", "round", "str", "format"}
_PLAIN = (ast.Name, ast.Attribute, ast.Subscript, ast.Constant, ast.Compare, ast.UnaryOp, ast.BinOp, ast.Tuple)


def is_overruled(frame: FrameType) -> bool:
    """Whether the rest of its `and` or `or` leads the same way whatever it gives, as in `n > 1 and self.training`."""
    for node, parent in itertools.pairwise(_enclosing(frame)):
        if isinstance(parent, ast.BoolOp):
            for operand in parent.values[parent.values.index(node) + 1 :]:
                try:
                    if _truth(operand, frame) is isinstance(parent.op, ast.Or):
                        return True
                except Exception:  # only the comparison's answer has kept the model from this
                    return False
        elif not _is_negation(parent):
            break
    return False


def broadcast_under(frame: FrameType) -> tuple[torch.Tensor, torch.Tensor] | None:
    """For the comparison in `if ...: x = x.expand(...)`, which decides nothing else, `x` before and after."""
    match _enclosing(frame)[1:2]:
        case [
            ast.If(
                _, [ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(ast.Name(of), method), args, []) as call)], []
            )
        ]:
            if name == of and method in _BROADCASTS and all(map(_is_pure, args)):
                return frame.f_locals[name], _value(call, frame)
    return None


def may_raise(frame: FrameType) -> bool:
    """Whether the frame is at an `if` that leads straight to an error."""
    statement = _parsed(frame).statements.get(frame.f_lineno)
    return isinstance(statement, ast.If) and isinstance(statement.body[0], ast.Raise)


def only_keeps_records(frame: FrameType, unknown: Any) -> bool:
    """Whether the statement that the frame is at only prints, logs, or stores into things of the type of `unknown`.

    That includes an `if` with nothing else in its branches. A list that one would append to gets `unknown` instead.
    """
    lists: list[list[Any]] = []

    def is_record(node: ast.expr) -> bool:
        holder = node.value if isinstance(node, ast.Subscript) else node
        return not isinstance(node, ast.Name) and _is_pure(holder) and type(_value(holder, frame)) is type(unknown)

    def is_temporary(name: str) -> bool:
        steps = [step for step in dis.get_instructions(frame.f_code) if "FAST" in step.opname]
        uses = [step.positions for step in steps if name in leaves(step.argval)]
        span = range(statement.lineno, statement.end_lineno + 1)
        is_local = isinstance(statement, ast.If) and name in frame.f_code.co_varnames
        return is_local and all(use is not None and use.lineno in span for use in uses)

    def is_idle(node: ast.stmt) -> bool:
        match node:
            case ast.If(body=body, orelse=orelse):
                return all(map(is_idle, (*body, *orelse)))
            case ast.Assign([ast.Name(name)], value):
                return is_temporary(name) and all(map(_only_summarises, ast.walk(value)))
            case ast.Assign(targets=targets) | ast.Delete(targets=targets):
                return all(map(is_record, targets))
            case ast.AugAssign(target=target):
                return is_record(target)
            case ast.Expr(ast.Call(func=callee)) if _is_pure(callee):
                function = _value(callee, frame)
                if type(function) is type(unknown):
                    return True
                owner = getattr(function, "__self__", None)
                if type(owner) is list and function.__name__ == "append":
                    lists.append(owner)
                    return True
                package = str(getattr(function, "__module__", "")).partition(".")[0]
                return function in _REPORTS or package in _REPORTERS or isinstance(owner, io.TextIOBase)
        return isinstance(node, ast.Pass)

    statement: Any = _parsed(frame).statements.get(frame.f_lineno)
    try:
        if statement is None or not is_idle(statement):
            return False
    except (NameError, AttributeError, LookupError):
        return False
    for each in lists:
        each.append(unknown)
    return True


def _only_summarises(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return (getattr(node.func, "attr", None) or getattr(node.func, "id", "")) in _SUMMARIES
    return not isinstance(node, ast.NamedExpr)


def _truth(node: Any, frame: FrameType) -> bool | None:
    """None where that depends on sizes or data."""
    if _is_negation(node):
        truth = _truth(node.operand, frame)
        return None if truth is None else not truth
    if not _is_pure(node):
        raise ValueError("evaluating it could change something")
    value = _value(node, frame)
    return bool(value) if value is None or type(value) in (bool, int, float, str) else None


def _is_negation(node: Any) -> bool:
    return isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not)


def _is_pure(node: Any) -> bool:
    """Of calls, only a few look-ups, and questions such as `is_compiling()`, are taken to change nothing."""
    if isinstance(node, ast.Call):
        name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
        is_allowed = name in ("size", "dim", "getLogger") or (name.startswith("is_") and not node.args)
    else:
        is_allowed = isinstance(node, _PLAIN) or not isinstance(node, ast.expr)
    return is_allowed and all(map(_is_pure, ast.iter_child_nodes(node)))


def _value(node: ast.expr, frame: FrameType) -> Any:
    return eval(compile(ast.unparse(node), __file__, "eval"), frame.f_globals, frame.f_locals)


def _enclosing(frame: FrameType) -> list[Any]:
    """The comparison that the frame is at, and the nodes around it, from the inside out. Empty without the source."""
    position = next(itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
    return _parsed(frame).comparisons.get(position, [])


class _Source(NamedTuple):
    comparisons: dict[tuple[Any, ...], list[ast.AST]]  # by position, each with the nodes around it
    statements: dict[int, ast.stmt]  # the outermost simple statement, or head of another, on each line


def _parsed(frame: FrameType) -> _Source:
    return _parse(tuple(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))


@functools.lru_cache(32)
def _parse(lines: tuple[str, ...]) -> _Source:
    source = _Source({}, {})

    def visit(node: ast.AST, outer: list[ast.AST]) -> None:
        if isinstance(node, ast.Compare):
            source.comparisons[node.lineno, node.end_lineno, node.col_offset, node.end_col_offset] = [node, *outer]
        elif isinstance(node, ast.stmt):
            head = node.test if isinstance(node, ast.If) else node
            for line in range(node.lineno, (node.lineno if hasattr(head, "body") else head.end_lineno or 0) + 1):
                source.statements.setdefault(line, node)
        for child in ast.iter_child_nodes(node):
            visit(child, [node, *outer])

    with contextlib.suppress(SyntaxError):  # a notebook's cell, say
        visit(ast.parse("".join(lines)), [])
    return source
