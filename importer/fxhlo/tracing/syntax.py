"""Reads a model's source: what a frame is in the middle of, and which pieces of code around it could be rewritten."""

import ast
import dis
import functools
import itertools
import linecache
import re
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any

from fxhlo.adapters.tracing import FLOAT_FUNCTIONS
from fxhlo.python_state.snapshot import nested_in
from fxhlo.tracing.plan import Site

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_LOOPS = (ast.For, ast.While)
_TESTS_OF_BINDING = {"locals", "eval", "exec", "NameError", "UnboundLocalError"}
_REPORTS = re.compile(r"\b(print|log\w*|warn\w*|info|debug|error|write|\w*_check|_assert\w*)$")
CONSTRUCTORS = [f"{kind}Tensor" for kind in ("", "Float", "Double", "Half", "Long", "Int", "Byte", "Bool")]
CASTS = "bool_ uint8 int8 int16 int32 int64 float16 float32 float64".split()  # of NumPy
TENSOR_FUNCTIONS = "exp expm1 log log10 log1p pow erf erfc atan2 hypot".split()  # of `math`
_CONVERSIONS = {*"int float len range min max isnan isinf isfinite array asarray".split(), *FLOAT_FUNCTIONS}
_CONVERSIONS |= {*CONSTRUCTORS, *TENSOR_FUNCTIONS, *CASTS, "arange"}


@functools.lru_cache(64)
def _parsed(source: str) -> ast.Module | None:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):
        return None


def tree_of(file: str) -> ast.Module | None:
    return _parsed("".join(linecache.getlines(file)))


def _first_line(function: ast.FunctionDef) -> int:
    return function.decorator_list[0].lineno if function.decorator_list else function.lineno


def _definition(frame: FrameType) -> ast.FunctionDef | None:
    code, tree = frame.f_code, tree_of(frame.f_code.co_filename)
    return definitions(tree).get((code.co_name, code.co_firstlineno)) if tree else None


@functools.lru_cache(64)
def definitions(tree: ast.Module) -> dict[tuple[str, int], ast.FunctionDef]:
    return {(each.name, _first_line(each)): each for each in ast.walk(tree) if isinstance(each, ast.FunctionDef)}


def own(nodes: Iterable[ast.AST], stop: tuple[type, ...] = _SCOPES) -> Iterator[ast.AST]:
    """These and all inside them, less what lies inside one of the `stop` kinds."""
    for node in nodes:
        yield node
        if not isinstance(node, stop):
            yield from own(ast.iter_child_nodes(node), stop)


def _has(nodes: Iterable[ast.AST], kinds: Any, stop: tuple[type, ...] = _SCOPES) -> bool:
    return any(isinstance(node, kinds) for node in own(nodes, stop))


def jumps(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Each `break` and `continue` of a loop that lies around these."""
    for node in own(nodes, _SCOPES + _LOOPS):
        if isinstance(node, ast.Break | ast.Continue):
            yield node
        elif isinstance(node, _LOOPS):
            yield from jumps(node.orelse)


def holds(node: ast.stmt, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or 0)


def _statements_at(function: ast.FunctionDef, line: int) -> list[ast.stmt]:
    """Innermost first."""
    statements = (node for node in own(function.body) if isinstance(node, ast.stmt))
    return [node for node in statements if holds(node, line)][::-1]


def sites_at(frame: FrameType) -> Iterator[Site]:
    """The pieces of code around where a frame is that no jump leaves but at their end, smallest first."""
    function, file = _definition(frame), frame.f_code.co_filename
    if function is None or not _can_run_again(function):
        return
    for node in _statements_at(function, frame.f_lineno):
        if _has([node], ast.Return):
            break
        if isinstance(node, _LOOPS) and not node.orelse:
            yield Site("loop", file, node.lineno, node.col_offset)
        if not any(jumps([node])):
            yield Site("statement", file, node.lineno, node.col_offset)
    yield Site("function", file, function.lineno, function.col_offset)


@functools.lru_cache(1024)
def _can_run_again(function: ast.FunctionDef) -> bool:
    def catches_all(node: ast.AST) -> bool:
        return isinstance(node, ast.ExceptHandler) and "BaseException" in ast.unparse(
            node.type or ast.Name("BaseException")
        )

    is_mangled = any(name.startswith("__") and not name.endswith("__") for name in stored(function.body))
    reaches_out = _has(function.body, (ast.Yield, ast.YieldFrom, ast.Global, ast.Nonlocal, ast.Match))
    tests_binding = not _TESTS_OF_BINDING.isdisjoint(loaded(function.body))
    return not (is_mangled or reaches_out or tests_binding or any(map(catches_all, own(function.body))))


def catches(frame: FrameType) -> bool:
    """Whether a frame is inside a `try` that has handlers."""
    function, line = _definition(frame), frame.f_lineno
    tries = [node for node in _statements_at(function, line) if isinstance(node, ast.Try)] if function else []
    return any(node.handlers and line < node.handlers[0].lineno for node in tries)


def only_reports(frame: FrameType) -> bool:
    """Whether the statement that a frame is at raises, checks, prints or logs."""
    function = _definition(frame)
    for node in _statements_at(function, frame.f_lineno)[:1] if function else ():
        callee = ast.unparse(node.value.func) if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) else ""
        return isinstance(node, ast.Raise | ast.Assert) or bool(_REPORTS.search(callee))
    return False


def identity_sites(functions: Iterable[FunctionType]) -> Iterator[Site]:
    """Those of them that have an `is` with anything but None."""
    for code in (function.__code__ for function in functions if identity_tests(function.__code__)):
        tree = tree_of(code.co_filename)
        if node := tree and definitions(tree).get((code.co_name, code.co_firstlineno)):
            yield Site("is", code.co_filename, node.lineno, node.col_offset)


@functools.lru_cache(8192)
def identity_tests(code: CodeType) -> list[Any]:
    """The instruction before each."""
    pairs = (pair for each in nested_in(code) for pair in itertools.pairwise(dis.get_instructions(each)))
    return [a for a, b in pairs if b.opname == "IS_OP" and (a.opname, a.argval) != ("LOAD_CONST", None)]


def conversion_at(frame: FrameType, line: int) -> Site | None:
    """The function of a frame, or around its comprehension, if this line of it calls `int`, `len` or their kin."""
    function, tree = _definition(frame), tree_of(frame.f_code.co_filename)
    if tree and frame.f_code.co_name.startswith("<"):
        around = (each for each in definitions(tree).values() if holds(each, line))
        function = max(around, key=lambda each: each.lineno, default=None)
    calls: Any = filter(is_conversion, ast.walk(function)) if function else ()
    if function and any(call.lineno <= line <= call.end_lineno for call in calls):
        return Site("numbers", frame.f_code.co_filename, function.lineno, function.col_offset)
    return None


def is_conversion(node: ast.AST) -> bool:
    callee = node.func if isinstance(node, ast.Call) else None
    return getattr(callee, "id", getattr(callee, "attr", None)) in _CONVERSIONS


def stored(nodes: Iterable[ast.AST]) -> list[str]:
    names: set[Any] = set()
    for node in own(nodes, _SCOPES + _COMPREHENSIONS):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.FunctionDef | ast.ClassDef | ast.ExceptHandler):
            names.add(node.name)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, _COMPREHENSIONS):
            names |= {each.target.id for each in ast.walk(node) if isinstance(each, ast.NamedExpr)}
    return sorted(names - {None})


def loaded(nodes: Iterable[ast.AST]) -> list[str]:
    return sorted({each.id for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name)})
