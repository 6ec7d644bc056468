"""Rewrites a model's functions for one trace, so that a statement, a loop or a whole body can run once for each path.

Only Python itself can set a function's variables. Code without source is not rewritten, and its paths join further out.
"""

import ast
import contextlib
import copy
import dis
import functools
from collections.abc import Collection, Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

from fxhlo.adapters.patching import with_constant
from fxhlo.python_state.snapshot import nested_in
from fxhlo.tracing import syntax
from fxhlo.tracing.plan import Site

_HELPER = "<fxhlo's helper>"  # a constant in the new code, until the object itself takes its place

_REGION = """
{name} = {helper!r}.{kind}({site!r}, {stored!r}, {loaded!r})
while True:
    {name}_again = {name}.again()
    ASSIGN
    if not {name}_again:
        break
    with {name}:
        BODY
"""


class _Rewriter(ast.NodeTransformer):
    def __init__(self, sites: Collection[Site]) -> None:
        self.sites = {(site.kind, site.line, site.column): site for site in sites}
        self.self_names: list[list[str]] = [[]]  # `super()` reads the first parameter without naming it

    def _site(self, kind: str, node: ast.AST) -> Site | None:
        return self.sites.get((kind, getattr(node, "lineno", 0), getattr(node, "col_offset", 0)))

    def visit(self, node: Any) -> Any:
        if isinstance(node, ast.FunctionDef):
            return self._function(node)
        if not isinstance(node, ast.stmt):
            return self.generic_visit(node)
        names = syntax.stored([node]), syntax.loaded([node])
        loop, statement = self._site("loop", node), self._site("statement", node)
        node = self.generic_visit(node)
        block = self._loop(loop, node, *names) if loop else [node]
        return self._region(statement, node, block, *names) if statement else block

    def _function(self, node: ast.FunctionDef) -> ast.FunctionDef:
        names = syntax.stored(node.body), syntax.loaded(node.body)
        for call in filter(syntax.is_conversion, [*ast.walk(node)]) if self._site("numbers", node) else ():
            call.func = _located(_expression(f"{_HELPER!r}.symbolic(CALLEE)", CALLEE=call.func), call.func)  # type: ignore[attr-defined]
        for test in filter(_is_identity_test, [*ast.walk(node)]) if self._site("is", node) else ():
            _become_call(test)
        self.self_names.append([each.arg for each in (*node.args.posonlyargs, *node.args.args)[:1]])
        self.generic_visit(node)
        if site := self._site("function", node):
            name = _name_of(site)
            for jump in [each for each in syntax.own(node.body) if isinstance(each, ast.Return)]:
                _become_raise(jump, _expression(f"{name}.returning(VALUE)", VALUE=jump.value or ast.Constant(None)))
            node.body = self._region(site, node.body[0], node.body, *names)
            node.body.append(_located(ast.parse(f"return {name}.result").body[0], node.body[0]))
        self.self_names.pop()
        return node

    def _loop(self, site: Site, node: Any, stored: list[str], loaded: list[str]) -> list[ast.stmt]:
        name = _name_of(site)
        for jump in [*syntax.jumps(node.body)]:
            _become_raise(jump, _expression(f"{name}.leaving({isinstance(jump, ast.Continue)})"))
        head: list[Any] = ast.parse(f"{name}.begin()").body
        if isinstance(node, ast.For):
            head.append(ast.Assign([node.target], _expression(f"{name}.item()")))
        else:
            head.append(ast.If(node.test, [ast.Pass()], [ast.Raise(_expression(f"{name}.leaving(False)"))]))
        block = self._region(site, node, [*(_located(each, node) for each in head), *node.body], stored, loaded)
        if isinstance(node, ast.For):
            call = _expression(f"{name}.over(ITEMS, {isinstance(node.iter, ast.Call)})", ITEMS=node.iter)
            block.insert(1, _located(ast.Expr(call), node))
        return block

    def _region(
        self, site: Site, at: ast.stmt, body: list[ast.stmt], stored: list[str], loaded: list[str]
    ) -> list[Any]:
        name, kind, loaded = _name_of(site), "loop" if site.kind == "loop" else "block", [*loaded, *self.self_names[-1]]
        block = ast.parse(
            _REGION.format(name=name, helper=_HELPER, kind=kind, site=tuple(site), stored=stored, loaded=loaded)
        ).body
        lines = [f"{each} = {name}.get({each!r})\nif {each} is {name}: del {each}" for each in stored]
        loop: Any = block[1]
        loop.body[1:2] = ast.parse("\n".join(lines)).body
        for each in block:
            _located(each, at)
        loop.body[-1].body = body
        return block


def _name_of(site: Site) -> str:
    return f"_fxhlo_{site.kind}_{site.line}_{site.column}"


def _expression(source: str, **parts: ast.expr) -> Any:
    call: Any = ast.parse(source, mode="eval").body
    call.args = [parts.get(getattr(each, "id", ""), each) for each in call.args]
    return call


def _located(node: Any, like: Any) -> Any:
    """New code takes the first line of what it stands for. The model's own parts keep theirs."""
    each: Any
    for each in ast.walk(node):
        if "lineno" in each._attributes and not hasattr(each, "is_models"):
            each.lineno = each.end_lineno = like.lineno
            each.col_offset = each.end_col_offset = like.col_offset
            each.is_models = True
    return node


def _become_raise(jump: Any, error: ast.expr) -> None:
    jump.__class__, jump.exc, jump.cause = ast.Raise, _located(error, jump), None


def _is_identity_test(node: Any) -> bool:
    is_single = isinstance(node, ast.Compare) and len(node.ops) == 1 and isinstance(node.ops[0], ast.Is | ast.IsNot)
    return is_single and getattr(node.comparators[0], "value", ...) is not None


def _become_call(test: Any) -> None:
    """`a is b` becomes `helper.identical(a, b) is True`."""
    call = _expression(f"{_HELPER!r}.identical(A, B)", A=test.left, B=test.comparators[0])
    test.left, test.comparators = _located(call, test), [_located(ast.Constant(True), test)]


def _steps(code: CodeType) -> list[Any]:
    """Equal for code from one source, whether it was compiled with its whole file or, as a notebook does, by itself."""
    steps = [step for each in nested_in(code) for step in dis.get_instructions(each)]
    return [
        (step.opname.replace("METHOD", "ATTR"), repr(step.argval) * _is_telling(step))
        for step in steps
        if step.opname not in ("PUSH_NULL", "EXTENDED_ARG", "NOP")
    ]


def _is_telling(step: dis.Instruction) -> bool:
    return step.opcode not in dis.hasjrel and not isinstance(step.argval, CodeType | frozenset)


def _compiled(tree: ast.Module, file: str) -> dict[tuple[str, int], CodeType]:
    codes = nested_in(compile(tree, file, "exec", dont_inherit=True))
    return {(code.co_name, code.co_firstlineno): code for code in codes}


def _only(body: list[ast.stmt], line: int) -> list[Any]:
    """Of a file or a class, the statement that holds this line, with no other methods."""
    kept = [copy.copy(node) for node in body if syntax.holds(node, line) or getattr(node, "module", "") == "__future__"]
    for node in kept:
        if isinstance(node, ast.ClassDef):
            node.body = _only(node.body, line)
    return kept


@functools.lru_cache(1024)
def _versions(tree: ast.Module, file: str, line: int, sites: frozenset[Site]) -> list[dict[tuple[str, int], CodeType]]:
    """The code of the function at this line and of those around it: as it is in the file, and rewritten."""
    old = ast.Module(_only(tree.body, line), [])
    new = copy.deepcopy(old)
    for node in ast.walk(new):
        node.is_models = True  # type: ignore[attr-defined]
    return [_compiled(old, file), _compiled(_Rewriter(sites).visit(new), file)]


def _with_sites(code: CodeType, sites: Collection[Site]) -> CodeType | None:
    key, tree = (code.co_name, code.co_firstlineno), syntax.tree_of(code.co_filename) if sites else None
    node = syntax.definitions(tree).get(key) if tree else None
    if not (tree and node and (own := frozenset(site for site in sites if syntax.holds(node, site.line)))):
        return None
    old, new = (each.get(key) for each in _versions(tree, code.co_filename, node.lineno, own))
    return new if old and new and new.co_freevars == code.co_freevars and _are_alike(old, code) else None


@functools.lru_cache(1024)
def _are_alike(a: CodeType, b: CodeType) -> bool:
    return _steps(a) == _steps(b)


@contextlib.contextmanager
def rewritten(functions: Iterable[FunctionType], sites: Collection[Site], helper: Any) -> Iterator[list[FunctionType]]:
    """Gives those that are left as they are, such as one whose file has changed since it was loaded."""
    left = []
    with contextlib.ExitStack() as undo:
        for function in functions:
            code = function.__code__
            if new := _with_sites(code, [site for site in sites if site.owner == code.co_filename]):
                undo.callback(setattr, function, "__code__", code)
                function.__code__ = with_constant(new, _HELPER, helper)
            else:
                left.append(function)
        yield left
