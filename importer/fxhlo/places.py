"""Has `torch.export` record where each op really stands.

Left alone, it gives an op in a helper function, a branch or a loop body the line in `forward` that led there.
"""

import contextlib
import itertools
import os
from collections.abc import Iterator, Mapping
from traceback import StackSummary

import torch
from torch.fx import GraphModule
from torch.fx.traceback import preserve_node_meta

from fxhlo import graphs
from fxhlo import torch_internals as internals

_PLUMBING = tuple(os.path.dirname(file) + os.sep for file in (torch.__file__, __file__))


@contextlib.contextmanager
def recording_lines(module: torch.nn.Module) -> Iterator[None]:
    # The tracer exists only once the export has begun.
    hook = module.register_forward_pre_hook(lambda *_: internals.filter_traced_frames(_users_frames))
    with hook, preserve_node_meta():  # which carries the lines of a body over from Dynamo
        yield


def _users_frames(stack: StackSummary) -> StackSummary:
    frames = itertools.dropwhile(lambda frame: frame.name != "forward", stack)
    return StackSummary.from_list([f for f in frames if f.name == "forward" or not f.filename.startswith(_PLUMBING)])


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
