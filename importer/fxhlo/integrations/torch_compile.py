"""The back end behind `torch.compile(model, backend="fxhlo")`, which torch finds through an entry point."""

import functools
import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import sympy
import torch
from torch.fx import GraphModule, Node

from fxhlo import autograd_internals as autograd
from fxhlo import capture, graphs
from fxhlo import torch_internals as internals
from fxhlo.api import import_captured
from fxhlo.lower import RANDOM_STATE
from fxhlo.options import Options
from fxhlo.program import Program
from fxhlo_maps import schemas
from fxhlo_maps.errors import InputError, UnsupportedError
from fxhlo_maps.hlo import sizes


def backend(
    module: GraphModule, examples: Sequence[Any], *, mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Any:
    """`options` are those of `fxhlo.export`, and `dump`, a folder that gets each graph's StableHLO."""
    if mode not in (None, "default"):
        raise ValueError(f"the mode {mode!r} is Inductor's; the fxhlo back end has no modes")
    options = dict(options or {})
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
        inputs = graphs.placeholders(module.graph)
        self.outputs = graphs.leaves(module.graph.output_node().args[0])
        self.positions = {node: index for index, node in enumerate(inputs)}
        examples = [node.meta.get("val") for node in inputs]
        self.input_sizes = [graphs.type_of(_sizes_of(example)) for example in examples]
        self.layouts = [_layout(leaf.meta.get("val")) if isinstance(leaf, Node) else None for leaf in self.outputs]
        captured = capture.from_graph(module, examples)
        # An input that is only handed on, such as a weight saved for the backward pass, needs no copy.
        captured.graph.output_node().args = (
            [None if leaf in self.positions else new for leaf, new in zip(self.outputs, _results(captured))],
        )
        self.captured = captured
        self.programs = [self._import(captured)]

    def _import(self, captured: capture.Captured) -> Program:
        with autograd.unset_fake_temporarily():
            program = import_captured(captured, self.options)
        if self.folder is not None:
            _write(Path(self.folder), self.kind, program.text(locations=True))
        return program

    def __call__(self, arguments: list[Any]) -> list[Any]:
        values = self._symbols(arguments)
        program = self._program_for(arguments, values)
        if RANDOM_STATE in program.signature.state:
            # Otherwise every graph would draw the same numbers, and `torch.manual_seed` would not repeat them.
            program.reset(seed=int(torch.randint(2**62, (), device="cpu")))
        results = program(*arguments)
        outputs = [
            arguments[self.positions[leaf]] if leaf in self.positions else _laid_out(result, layout, values)
            for leaf, result, layout in zip(self.outputs, results, self.layouts, strict=True)
        ]
        arguments.clear()  # so that the backward pass frees what was saved for it
        return outputs

    def _symbols(self, arguments: Sequence[Any]) -> dict[sympy.Symbol, int]:
        values = {}
        for traced, argument in zip(self.input_sizes, arguments):
            for size, actual in zip(traced, _sizes_of(argument)):
                if linear := sizes.as_linear(size):
                    values.setdefault(linear.symbol, (actual - linear.offset) // linear.scale)
        return values

    def _program_for(self, arguments: Sequence[Any], values: Mapping[sympy.Symbol, int]) -> Program:
        """A lowering may assume more about sizes than Dynamo guards. Other sizes get a module of their own."""
        for program in self.programs if values else ():
            try:
                program._runtime.bind(arguments, {})
            except InputError:
                continue
            return program
        if not values:
            return self.programs[0]
        facts = self.captured.facts
        examples = {symbol: values.get(symbol, example) for symbol, example in facts.examples.items()}
        program = self._import(replace(self.captured, facts=replace(facts, examples=examples)))
        program._runtime.bind(arguments, {})
        self.programs.append(program)
        return program


def _results(captured: capture.Captured) -> list[Any]:
    return list(captured.graph.output_node().args[0])


def _sizes_of(argument: Any) -> list[Any]:
    if isinstance(argument, torch.Tensor):
        return [*argument.shape, *argument.stride(), argument.storage_offset()]
    return [argument]


def _layout(example: Any) -> tuple[list[Any], Any, torch.device] | None:
    if not isinstance(example, torch.Tensor):
        return None
    return graphs.type_of(example.stride()), internals.expression(example.storage_offset()), example.device


def _laid_out(result: Any, layout: Any, values: Mapping[sympy.Symbol, int]) -> Any:
    """Give a result eager's strides: later code may `view` it, and AOTAutograd rebuilds views from them."""
    if layout is None or result is None:
        return result
    *strides, offset = (sizes.substituted(size, values) for size in (*layout[0], layout[1]))
    result = result.to(layout[2])
    if not sizes.is_static([*strides, offset]) or not result.numel() or (*strides, offset) == (*result.stride(), 0):
        return result
    end = offset + 1 + sum((size - 1) * stride for size, stride in zip(result.shape, strides))
    placed = result.new_empty(end).as_strided(result.shape, strides, offset)
    distinct = tuple(slice(None) if stride else slice(1) for stride in strides)
    placed[distinct].copy_(result[distinct])
    return placed.detach()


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
