"""Has `torch.export` record where each op really stands.

Left alone, it gives an op in a helper function, a branch or a loop body the line in `forward` that led there.
"""

import contextlib
import itertools
import linecache
import os
import sys
from collections.abc import Callable, Mapping
from traceback import FrameSummary, extract_tb
from types import FrameType
from typing import Any

import numpy
import opt_einsum
import sympy
import torch
from torch.fx import GraphModule

import fxhlo_maps
from fxhlo.adapters import torch_internals as internals
from fxhlo.capture import graphs

_TORCH, _STAGE = os.path.dirname(torch.__file__) + os.sep, os.path.dirname(__file__)
_PLUMBING = (
    _TORCH,
    *(os.path.dirname(file) + os.sep for file in (_STAGE, fxhlo_maps.__file__, opt_einsum.__file__, sympy.__file__)),
)
# The parts of torch that run in eager just as they do in a trace.
_LAYERS = tuple(_TORCH + part for part in (f"nn{os.sep}", f"distributions{os.sep}", "functional.py", "_tensor.py"))


def is_users_file(path: str) -> bool:
    return not path.startswith(_PLUMBING) and path != contextlib.__file__


def is_models(frame: FrameType) -> bool:
    """Whether this is the user's code, or that of one of torch's layers."""
    return is_users_file(frame.f_code.co_filename) or frame.f_code.co_filename.startswith(_LAYERS)


def traced_frames(frame: FrameType | None = None) -> list[FrameType]:
    """Those inside `run`, innermost first."""
    # A caller that held its own frame would keep them all alive, and torch copies a new tensor that anyone else holds.
    frames, frame = [], frame or sys._getframe(2)
    while frame and frame.f_code is not run.__code__:
        frames.append(frame)
        frame = frame.f_back
    return frames if frame else []


def users_line(frame: FrameType | None = None) -> str:
    """Where the traced code is, as `file:line`: its innermost frame outside torch, or else in one of torch's layers."""
    frames = list(filter(is_models, traced_frames(frame)))
    users = [each for each in frames if is_users_file(each.f_code.co_filename)]
    return next((f"{each.f_code.co_filename}:{each.f_lineno}" for each in (*users, *frames)), "")


def last_users_frame(error: BaseException) -> FrameSummary | None:
    frames = (frame for frame in reversed(extract_tb(error.__traceback__)) if is_users_file(frame.filename))
    return next((frame for frame in frames if not _is_numpys_or_pythons(frame.filename)), None)


def line_of(error: BaseException, template: str = "{file}:{line}") -> str:
    """Where the user's code was when this was raised, or "". The template may also show its `code`."""
    frame = last_users_frame(error)
    return template.format(file=frame.filename, line=frame.lineno, code=frame.line) if frame else ""


def _is_numpys_or_pythons(path: str) -> bool:
    is_pythons = path.startswith(os.path.dirname(os.__file__) + os.sep) and "-packages" not in path
    return is_pythons or path.startswith(os.path.dirname(numpy.__file__) + os.sep)


def run(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Calls the code that is traced. Its frame marks where that code's own frames begin."""
    return function(*args, **kwargs)


def record_lines() -> None:
    """For the export under way."""
    internals.record_stacks(_users_stack)


def _users_stack() -> str:
    """From the outermost `forward` on, as Python prints it."""
    frames = itertools.dropwhile(lambda frame: frame.f_code.co_name != "forward", reversed(traced_frames()))
    kept = (each for each in frames if each.f_code.co_name == "forward" or is_users_file(each.f_code.co_filename))
    return "".join(map(printed, kept)).strip()


def printed(frame: FrameType) -> str:
    file, line = frame.f_code.co_filename, frame.f_lineno
    return f'  File "{file}", line {line}, in {frame.f_code.co_name}\n    {linecache.getline(file, line).strip()}\n'


def name_modules_in_bodies(exported: GraphModule, model: torch.nn.Module) -> None:
    """Dynamo, which traces bodies, knows a module by its id, and nothing of the calls around the body."""
    _name_modules(exported, {str(id(module)): path for path, module in model.named_modules()})


def _name_modules(outer: GraphModule, paths: Mapping[str, str]) -> None:
    for reference in outer.graph.find_nodes(op="get_attr"):
        if not (isinstance(body := graphs.attribute(reference), GraphModule) and reference.users):
            continue
        around = next(iter(reference.users)).meta.get("nn_module_stack", {})
        for node in body.graph.nodes:
            calls = node.meta.get("nn_module_stack", {})
            if node.op == "call_function" and not calls.keys() & around.keys():
                found = {key: (paths.get(key.partition("@")[0]), kind) for key, (_, kind) in calls.items()}
                node.meta["nn_module_stack"] = around | {key: call for key, call in found.items() if call[0]}
        _name_modules(body, paths)
