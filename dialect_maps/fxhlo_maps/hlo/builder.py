"""The module under construction, and `emit`, through which every op is made."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import sympy
from jax.extend.mlir import ir, passmanager
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from fxhlo_maps.hlo.dtypes import NARROWER, TensorType
from fxhlo_maps.hlo.sizes import Condition, plain
from fxhlo_maps.hlo.value import Value

_current: ContextVar[Builder] = ContextVar("builder")


class Guard(NamedTuple):
    """A condition on sizes without which the module would be wrong."""

    condition: Condition
    reason: str


class Site(NamedTuple):
    """Where in the user's program the ops being made come from."""

    node: str = ""
    op: str = ""
    module: str = ""
    file: str = ""
    line: int = 0
    code: str = ""

    @property
    def source(self) -> str:
        return f"{self.file}:{self.line}" if self.file else ""

    @property
    def brief_source(self) -> str:
        """For messages that are saved with a program, which must not tell of the user's folders."""
        return os.path.basename(self.source)


class Region(NamedTuple):
    """The body of an op, as a function from its arguments to its results."""

    arguments: Sequence[TensorType]
    body: Callable[..., Sequence[Value]]
    # XLA lets only control flow refer to the values around it.
    sees_outside: bool = False


@dataclass
class Scope:
    """One block, and what is known inside it."""

    block: Any
    end: Any  # where the next op goes
    made: ChainMap[Any, Any] = field(default_factory=ChainMap)  # so that an equal op is never made twice
    symbols: ChainMap[sympy.Symbol, Any] = field(default_factory=ChainMap)  # see symbols.py
    iterations: tuple[Value, ...] = ()  # of the enclosing loops, which keep their random draws apart
    is_checked: bool = False  # see checks.py


class Builder:
    """Builds `@main`, or edits the one in a given module. Inside `with builder.active()`, `hlo` adds ops to it."""

    def __init__(self, module: Any = None) -> None:
        self.context = new_context() if module is None else module.context
        with self.context, ir.Location.unknown() as nowhere:
            self.location = nowhere
            self.module = ir.Module.create() if module is None else module
            if module is None:
                self.main = ir.Operation.create("func.func", regions=1, ip=ir.InsertionPoint(self.module.body))
                self.main.regions[0].blocks.append()
            else:
                self.main = ir.SymbolTable(module.operation)["main"].operation
            block = self.main.regions[0].blocks[0]
            self.scope = self.top = Scope(block, ir.InsertionPoint(block))
        self.site = Site()
        self.examples: Mapping[sympy.Symbol, int] = {}  # the sizes in the call that was traced
        self.size_names: dict[sympy.Symbol, str] = {}  # as the user knows them
        self.guards: dict[Condition, Guard] = {}
        # Arguments that turn out to be needed. `finish` puts them wherever its caller lists them.
        self.size_arguments: dict[sympy.Expr, Value] = {}
        self.random_state: Value | None = None
        self.measured: dict[sympy.Symbol, Value] = {}  # sizes that depend on data, as the module computes them
        self.skipped_checks = 0
        self.functions: dict[str, str] = {}  # the name of each composite's decomposition, by its text
        self.narrow = False  # whether 64-bit types will be made 32-bit ones in the end
        self.layout: str | None = None  # of every convolution, if the consumer has one: see channels.py
        self.has_loops = True  # whether the consumer does. If not, only those of a known length can be written out.
        self.draws = 0
        self.fresh_symbols = 0
        self._types: dict[TensorType, Any] = {}
        self._attributes: dict[str, Any] = {}

    @contextlib.contextmanager
    def active(self) -> Iterator[Builder]:
        token = _current.set(self)
        try:
            with self.context, ir.Location.unknown():
                yield self
        finally:
            _current.reset(token)

    def locate(self, site: Site) -> None:
        """Give the next ops a location that nests module path, node and line."""
        self.site = site
        location = ir.Location.file(_encodable(site.file), site.line, 0) if site.file else ir.Location.unknown()
        for name in filter(None, (site.node, site.module)):
            location = ir.Location.name(_encodable(name), childLoc=location)
        self.location = location

    def worded(self, message: str) -> str:
        """With the user's names for sizes in place of torch's, such as `s77`."""
        names = {symbol.name: name for symbol, name in self.size_names.items()}
        return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), message)

    def type(self, tensor: TensorType) -> Any:
        if tensor not in self._types:
            self._types[tensor] = ir.Type.parse(tensor.mlir())
        return self._types[tensor]

    def attribute(self, attribute: Any) -> Any:
        """Attributes are written in MLIR's own syntax. Users' text must come as a `string_attribute`."""
        if not isinstance(attribute, str):
            return attribute
        if attribute not in self._attributes:
            self._attributes[attribute] = ir.Attribute.parse(attribute)
        return self._attributes[attribute]

    def argument(self, tensor: TensorType) -> Value:
        """A new argument of `@main`."""
        return Value(self.top.block.add_argument(self.type(tensor), ir.Location.unknown()), *tensor)

    def merge_arguments(self, spare: Value, kept: Value) -> None:
        spare.handle.replace_all_uses_with(kept.handle)
        self.top.block.erase_argument(spare.handle.arg_number)

    @contextlib.contextmanager
    def inside(self, scope: Scope) -> Iterator[None]:
        outer, self.scope = self.scope, scope
        try:
            yield
        finally:
            self.scope = outer

    def aside(self) -> contextlib.AbstractContextManager[None]:
        """No later op uses those that are made inside, so removing them leaves the module as if they never were."""
        return self.inside(
            replace(self.scope, made=self.scope.made.new_child(), symbols=self.scope.symbols.new_child())
        )

    def fill(self, target: Any, region: Region) -> None:
        block = target.blocks.append(*map(self.type, region.arguments))
        outer = self.scope
        made = outer.made.new_child() if region.sees_outside else ChainMap()
        is_checked = outer.is_checked and region.sees_outside
        scope = Scope(block, ir.InsertionPoint(block), made, outer.symbols.new_child(), outer.iterations, is_checked)
        with self.inside(scope):
            results = region.body(*(Value(handle, *kind) for handle, kind in zip(block.arguments, region.arguments)))
            emit_many("return", results, [])

    def finish(
        self, arguments: Sequence[tuple[Value, dict[str, str | int]]], results: Sequence[tuple[Value, dict[str, str]]]
    ) -> Any:
        """Close `@main`, given all its arguments and results in their final order, each with its attributes."""
        block = self.top.block
        # First, because a result may be one of the arguments that are replaced below.
        ir.Operation.create("func.return", operands=[value.handle for value, _ in results], ip=self.top.end)
        if [value.handle for value, _ in arguments] != list(block.arguments):
            for value, _ in arguments:
                value.handle.replace_all_uses_with(self.argument(value.type).handle)
            for _ in range(len(block.arguments) - len(arguments)):
                block.erase_argument(0)
        kinds = [[self.type(value.type) for value, _ in side] for side in (arguments, results)]
        self.main.attributes["sym_name"] = string_attribute("main")
        self.main.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(*kinds))
        self.main.attributes["arg_attrs"] = ir.ArrayAttr.get([self._labels(labels) for _, labels in arguments])
        self.main.attributes["res_attrs"] = ir.ArrayAttr.get([self._labels(labels) for _, labels in results])
        run_passes(self.module, "trivial-dce")  # also verifies
        return self.module

    def _labels(self, labels: Any) -> Any:
        return ir.DictAttr.get({key: self._label(label) for key, label in labels.items()})

    def _label(self, label: str | int) -> Any:
        return string_attribute(label) if isinstance(label, str) else self.attribute(f"{label} : i32")


def current() -> Builder:
    return _current.get()


def stored(dtype: Any) -> Any:
    """The dtype that will hold values of this one on the target."""
    builder = _current.get(None)
    return NARROWER.get(dtype, dtype) if builder and builder.narrow else dtype


def emit(name: str, operands: Sequence[Value], result: TensorType, **attributes: Any) -> Value:
    """Append `stablehlo.<name>`, unless an equal op is already in sight."""
    made = _current.get().scope.made
    key = (name, result, *[operand.handle for operand in operands], *attributes.items())
    for layer in made.maps:
        if key in layer:
            return layer[key]
    (value,) = emit_many(name, operands, [result], **attributes)
    made[key] = value
    return value


def emit_many(
    name: str,
    operands: Sequence[Value],
    results: Sequence[TensorType],
    regions: Sequence[Region] = (),
    **attributes: Any,
) -> list[Value]:
    """Append `stablehlo.<name>`, with any number of results and regions."""
    builder = _current.get()
    results = [_with_plain_sizes(result) for result in results]
    operation = ir.Operation.create(
        f"stablehlo.{name}",
        [builder.type(result) for result in results],
        [operand.handle for operand in operands],
        {key: builder.attribute(attribute) for key, attribute in attributes.items()},
        None,
        len(regions),
        builder.location,
        builder.scope.end,
    )
    for index, region in enumerate(regions):
        builder.fill(operation.regions[index], region)
    return [Value(handle, *result) for handle, result in zip(operation.results, results)]


def _with_plain_sizes(tensor: TensorType) -> TensorType:
    """Arithmetic on sizes can cancel every symbol and leave a sympy integer, which is a static size."""
    return TensorType(tuple([size if type(size) is int else plain(size) for size in tensor.shape]), tensor.dtype)


def listed(numbers: Iterable[Any]) -> str:
    return f"[{', '.join(map(str, numbers))}]"


def array_attribute(numbers: Iterable[Any]) -> str:
    items = ", ".join(map(str, numbers))
    return f"array<i64: {items}>" if items else "array<i64>"


def string_attribute(text: str) -> Any:
    return ir.StringAttr.get(_encodable(text))


def _encodable(text: str) -> str:
    """File names that are not UTF-8 reach Python as lone surrogates, which MLIR refuses."""
    return text.encode(errors="backslashreplace").decode()


def new_context() -> Any:
    _register_passes()
    context = mlir.make_ir_context()
    context.enable_multithreading(False)  # a forked process would wait for threads that it does not have
    # JAX does not register the dialect of quantised types, but this pass brings it in.
    run_passes(ir.Module.create(ir.Location.unknown(context)), "vhlo-legalize-to-stablehlo")
    return context


@functools.cache
def _register_passes() -> None:
    stablehlo.register_stablehlo_passes()


def run_passes(module: Any, pipeline: str) -> None:
    passmanager.PassManager.parse(f"builtin.module({pipeline})", module.context).run(module.operation)
