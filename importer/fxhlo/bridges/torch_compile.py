"""The back end behind `torch.compile(model, backend="fxhlo")`, which torch finds through an entry point."""

import functools
import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import sympy
import torch
from torch.fx import GraphModule, Node

from fxhlo import capture
from fxhlo.adapters import autograd
from fxhlo.bridges.torch_layouts import Layout, laid_out
from fxhlo.capture import graphs
from fxhlo.options import Options
from fxhlo.pipeline import import_captured
from fxhlo.runtime import Runtime
from fxhlo.runtime.caches import EXECUTABLES_KEPT
from fxhlo.signature import input_rules
from fxhlo.transforms import large_constants, serializing
from fxhlo_maps import schemas
from fxhlo_maps.errors import InputError, UnsupportedError
from fxhlo_maps.hlo import sizes

# Where each symbol is read: which argument or result, which of its `_sizes_of`, and in what form.
Places = dict[sympy.Symbol, tuple[int, int, sizes.Linear]]


def backend(
    module: GraphModule, examples: Sequence[Any], *, mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Any:
    """`options` are those of `fxhlo.export`, and `dump`, a folder that gets each graph's StableHLO."""
    if mode not in (None, "default"):
        raise ValueError(f"the mode {mode!r} is Inductor's; the fxhlo back end has no modes")
    options, known = dict(options or {}), ["dump", *(field.name for field in fields(Options))]
    if unknown := [name for name in options if name not in known]:
        raise ValueError(f"the fxhlo back end has no option {unknown[0]!r}; it has {', '.join(known)}")
    folder = options.pop("dump", None)
    settings = Options(**options)
    if settings.weights == "constants":
        raise ValueError('weights="constants" cannot be honoured: torch.compile passes the weights in on every call')
    if lost := sorted(str(op) for op in settings.named_ops() if schemas.is_composite(op) and _calls(module, op)):
        raise UnsupportedError(
            f"an option names {lost[0]}, which torch.compile takes apart before a back end sees it; "
            "name its parts, or use fxhlo.export"
        )
    kinds = {"inference_compiler": "inference", "fw_compiler": "forward", "bw_compiler": "backward"}
    compilers = {role: functools.partial(CompiledGraph, settings, folder, kind) for role, kind in kinds.items()}
    return autograd.through_aot_autograd(module, examples, **compilers)


def _calls(module: GraphModule, op: schemas.Op) -> bool:
    """Dynamo's graph holds torch functions and methods, which are named like their ops."""
    bodies = [each.graph for each in module.modules() if isinstance(each, GraphModule)]
    targets = [node.target for body in bodies for node in body.nodes if node.op in ("call_function", "call_method")]
    names = {str(getattr(target, "__name__", target)).partition(".")[0] for target in targets}
    return op.overloadpacket.__name__ in names


class CompiledGraph:
    """One of AOTAutograd's graphs. Those are functional: it applies writes to inputs and buffers itself."""

    def __init__(self, options: Options, folder: str | os.PathLike[str] | None, kind: str, module: GraphModule) -> None:
        self.options, self.folder, self.kind = options, folder, kind
        inputs, outputs = graphs.placeholders(module.graph), graphs.leaves(module.graph.output_node().args[0])
        # An input that is only handed on, such as a weight saved for the backward pass, needs no copy.
        self.handed_on = {index: inputs.index(leaf) for index, leaf in enumerate(outputs) if leaf in inputs}
        examples = [node.meta.get("val") for node in inputs]
        # What orders effects is a tensor in the graph, and None in a call.
        effects = [node for node in module.graph.nodes if getattr(node.target, "__name__", "") == "with_effects"]
        self.tokens = [inputs.index(node.args[0]) for node in effects if node.args[0] in inputs]
        computed = {
            index: leaf.meta.get("val")
            for index, leaf in enumerate(outputs)
            if isinstance(leaf, Node) and index not in self.handed_on
        }
        self.input_symbols = _symbols_in({index: _sizes_of(example) for index, example in enumerate(examples)})
        shapes = {index: each.shape if torch.is_tensor(each) else [each] for index, each in computed.items()}
        self.data_symbols = {s: place for s, place in _symbols_in(shapes).items() if s not in self.input_symbols}
        layouts = {index: Layout.of(each) for index, each in computed.items() if torch.is_tensor(each)}
        self.layouts = functools.lru_cache(EXECUTABLES_KEPT)(
            lambda *values: {index: layout.substituted(dict(values)) for index, layout in layouts.items()}
        )
        self.captured = capture.from_graph(module, examples)
        end = self.captured.graph.output_node()
        end.args = ([None if index in self.handed_on else leaf for index, leaf in enumerate(end.args[0])],)
        self.programs = [self._import(self.captured)]

    def _import(self, captured: capture.Captured) -> Runtime:
        with autograd.unset_fake_temporarily():
            program = import_captured(captured, self.options)
        if self.folder is not None:
            _write(
                Path(self.folder).expanduser(),
                self.kind,
                serializing.text(large_constants.dumped(program.lowered), locations=True),
            )
        return program

    def __call__(self, arguments: list[Any]) -> list[Any]:
        # Dynamo has followed the `__torch_function__` of any subclass, so the graph is one of plain tensors.
        given = [x.as_subclass(torch.Tensor) if input_rules.why_not_plain(x) else x for x in arguments]
        for index in self.tokens:
            given[index] = torch.empty(0)
        values = _read(self.input_symbols, given)
        program = self._program_for(given, values) if values else self.programs[0]
        if program.signature.draws:
            # Otherwise every graph would draw the same numbers, and `torch.manual_seed` would not repeat them.
            program.store.reset(seed=int(torch.randint(2**62, (), device="cpu")))
        results = program.call(given, {})
        outputs = laid_out(results, self.layouts(*values.items(), *_read(self.data_symbols, results).items()))
        for index, position in self.handed_on.items():
            outputs[index] = arguments[position]
        arguments.clear()  # so that the backward pass frees what was saved for it
        return outputs

    def _program_for(self, arguments: Sequence[Any], values: Mapping[sympy.Symbol, int]) -> Runtime:
        """A lowering may assume more about sizes than Dynamo guards. Other sizes get a module of their own."""
        for program in self.programs:
            if _refusal(program, arguments) is None:
                return program
        facts = self.captured.facts
        examples = {symbol: values.get(symbol, example) for symbol, example in facts.examples.items()}
        program = self._import(replace(self.captured, facts=replace(facts, examples=examples)))
        if refusal := _refusal(program, arguments):
            raise refusal
        self.programs.append(program)
        return program


def _refusal(program: Runtime, arguments: Sequence[Any]) -> InputError | None:
    try:
        program.bind(arguments, {})
    except InputError as error:
        return error
    return None


def _sizes_of(argument: Any) -> list[Any]:
    if isinstance(argument, torch.Tensor):
        return [*argument.shape, *argument.stride(), argument.storage_offset()]
    return [argument]


def _symbols_in(traced: Mapping[int, Sequence[Any]]) -> Places:
    places: Places = {}
    for index, numbers in traced.items():
        for position, size in enumerate(graphs.type_of(list(numbers))):
            if (linear := sizes.as_linear(size)) and linear.symbol.is_integer:
                places.setdefault(linear.symbol, (index, position, linear))
    return places


def _read(places: Places, actual: Sequence[Any]) -> dict[sympy.Symbol, int]:
    return {
        symbol: (_sizes_of(actual[index])[position] - linear.offset) // linear.scale
        for symbol, (index, position, linear) in places.items()
    }


def _write(folder: Path, kind: str, text: str) -> None:
    """Under the next free number, so that no graph of this process or of another is overwritten."""
    folder.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(len(list(folder.glob("*.mlir")))):
        try:
            with (folder / f"{number:03}_{kind}.mlir").open("x", encoding="utf-8") as file:
                file.write(text)
        except FileExistsError:
            continue
        return
