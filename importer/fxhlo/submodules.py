"""Cuts a submodule out of a model, with the inputs that it gets there."""

import contextlib
import copy
import difflib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.export import Dim, ExportedProgram

from fxhlo import python_state
from fxhlo.adapters.torch_internals import expression, pytree
from fxhlo.checking import eager, rounding
from fxhlo.checking.compare import compare
from fxhlo.lowering.diagnostics import describe
from fxhlo.options import Options
from fxhlo.python_state.snapshot import Snapshot, is_dense
from fxhlo.signature import objects
from fxhlo.signature.structure import as_call
from fxhlo.strategies import capture_model
from fxhlo_maps.errors import Error, UnsupportedError

Call = tuple[tuple[Any, ...], dict[str, Any]]


class PathError(Error, ValueError):
    """A path names no submodule that the model calls."""


class Part(NamedTuple):
    """As `fxhlo.export` takes them."""

    module: Any
    args: Any
    kwargs: Any
    dynamic_shapes: Any = None


class Visit(NamedTuple):
    """One call of a submodule by its model."""

    path: str
    module: torch.nn.Module
    call: Call
    generator: torch.Tensor  # its state as the call began
    outputs: Any = None


def cut(model: Any, args: Any, kwargs: Any, dynamic_shapes: Any, path: str | None, options: Options) -> Part:
    """The submodule at `path` and its first call. The arguments and `dynamic_shapes` are the whole model's."""
    if path is None:
        return Part(model, args, kwargs, dynamic_shapes)
    visit = first_visit(model, as_call(args, kwargs), path)
    module = alone(visit).module
    shapes = dynamic_shapes and _dynamic_shapes(Part(model, args, kwargs, dynamic_shapes), visit, options)
    return Part(module, visit.call[0], visit.call[1], shapes or None)


def with_layers(model: Any) -> Any:
    """An exported program is flat, and remembers which module each op came from."""
    return torch.export.unflatten(model) if isinstance(model, ExportedProgram) else model


def first_visit(model: Any, call: Call, path: str) -> Visit:
    model = with_layers(model)
    module = _find(model, path)
    if found := visits(model, call, {path: module}, only_first=True):
        return found[0]
    inner = [f"{path}.{name}" for name, _ in module.named_children()]
    hint = f"; name a module inside it, such as {inner[0]!r}" if inner else ""
    raise PathError(f"module: the model does not call {path!r} for these inputs{hint}")


def _find(model: Any, path: str) -> torch.nn.Module:
    if not isinstance(path, str):
        raise TypeError(f'module is the path of a submodule, such as "encoder.layer.0", not a {type(path).__name__}')
    owner = python_state.owner_of(model)
    if owner is None:
        raise PathError("module: the model is a function, which has no submodules")
    modules = dict(owner.named_modules(remove_duplicate=False))
    if path not in modules:
        near = [name for name in modules if name.endswith(f".{path}")] or difflib.get_close_matches(path, modules)
        known = ", ".join(near[:3] or [name for name, _ in owner.named_children()]) or "none"
        raise PathError(
            f"module: the model has no submodule {path!r}; {'the nearest are' if near else 'it has'} {known}"
        )
    if isinstance(modules[path], torch.jit.ScriptModule):
        raise UnsupportedError(f"module: {path} is compiled by TorchScript, which does not show its calls")
    return modules[path]


class _Enough(BaseException):
    """Ends a call of the model early, past any handler of its own."""


def visits(model: Any, call: Call, modules: Mapping[str, torch.nn.Module], only_first: bool = False) -> list[Visit]:
    """Run the model in eager, and leave it as it was. Gives the calls of these submodules, in the order they end."""
    begun: dict[str, Visit] = {}
    ended: list[Visit] = []

    def begin(path: str, inner: Call) -> None:
        begun[path] = Visit(path, modules[path], eager.arguments(_with_own_objects(inner)), torch.get_rng_state())

    def end(path: str, outputs: Any) -> None:
        ended.append(begun[path]._replace(outputs=eager.cloned(objects.boxed(outputs))))
        if only_first:
            raise _Enough

    with undone(model), contextlib.ExitStack() as stack, contextlib.suppress(_Enough):
        for path, module in modules.items():
            stack.enter_context(_watching(module, functools.partial(begin, path), functools.partial(end, path)))
        args, kwargs = eager.arguments(_with_own_objects(call))
        try:
            model(*args, **kwargs)
        except Exception as error:
            raise Error(f"eager PyTorch fails on the example: {describe(error)}") from error
    return ended


@contextlib.contextmanager
def undone(model: Any) -> Iterator[None]:
    """For eager calls that must leave no trace. Torch's fused transformer layers would skip their submodules."""
    held = (x for x in Snapshot(model).objects.values() if is_dense(x) and not x.is_meta)
    tensors = {
        str(id(x)): x for x in held if not torch.nn.parameter.is_lazy(x)
    }  # a model may write to its parameters too
    with eager.restoring_attributes(model), eager.restoring_values(tensors), contextlib.ExitStack() as stack:
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        yield


@contextlib.contextmanager
def _watching(module: torch.nn.Module, begin: Callable[[Call], None], end: Callable[[Any], None]) -> Iterator[None]:
    """Tells of each outermost call, be it of the module, with its hooks, or of its `forward` alone."""
    depth, forward, own = 0, module.forward, vars(module).get("forward")

    def enter(_: Any, args: Any, kwargs: Any) -> None:
        nonlocal depth
        if (depth := depth + 1) == 1:
            begin((args, kwargs))

    def leave(_: Any, args: Any, outputs: Any) -> None:
        nonlocal depth
        if (depth := depth - 1) == 0:
            end(outputs)

    @functools.wraps(forward)
    def watched(*args: Any, **kwargs: Any) -> Any:
        enter(module, args, kwargs)
        leave(module, args, outputs := forward(*args, **kwargs))
        return outputs

    with module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True), module.register_forward_hook(leave):
        vars(module)["forward"] = watched
        try:
            yield
        finally:
            del vars(module)["forward"]
            vars(module).update({"forward": own} if own else {})


def alone(visit: Visit) -> Visit:
    """The visit as a program can repeat it.

    What the model does to a submodule before it calls it is not among the inputs and would be lost, so that is refused.
    """
    advice = "The model prepares it in a way that its inputs do not show, as by autocast or by setting an attribute"
    with undone(visit.module):
        torch.set_rng_state(visit.generator)
        args, kwargs = call = eager.arguments(_with_own_objects(visit.call))
        given = pytree.tree_leaves(call)
        before = [*map(_contents, given)]
        try:
            outputs = visit.module(*args, **kwargs)
        except Exception as error:
            raise UnsupportedError(f"{visit.path} fails outside its model: {describe(error)}. {advice}") from error
        changed = [index for index, leaf in enumerate(given) if _contents(leaf) != before[index]]
        outputs, *after = eager.cloned(objects.boxed([outputs, *(given[index] for index in changed)]))
    outside, inside = pytree.tree_leaves(outputs), pytree.tree_leaves(visit.outputs)
    pairs = [(a, b) for a, b in zip(outside, inside) if is_dense(b) and not b.is_meta]
    is_off = any(compare(a, b).error > rounding.tolerance(b.dtype, rounding.MANY) for a, b in pairs)
    if is_off or len(outside) != len(inside):
        raise UnsupportedError(f"{visit.path} gives other results outside its model than inside. {advice}")
    return visit._replace(module=_returning(visit.module, changed), outputs=(outputs, *after)) if changed else visit


def _contents(leaf: Any) -> Any:
    """Of an object among the arguments. Its layout holds some attributes by reference, so that goes as text."""
    leaves, tree = pytree.tree_flatten(objects.boxed(leaf))
    return repr(tree), [id(each) if isinstance(each, torch.Tensor) else repr(each) for each in leaves]


def _with_own_objects(call: Call) -> Call:
    """Copies of the objects among the arguments, such as a cache, over the same tensors."""

    def copied(leaf: Any) -> Any:
        if (box := objects.boxed(leaf)) is leaf:
            return leaf
        return copy.deepcopy(leaf, {id(x): x for x in pytree.tree_leaves(box) if isinstance(x, torch.Tensor)})

    return pytree.tree_map(copied, call)


def _returning(module: torch.nn.Module, changed: Sequence[int]) -> torch.nn.Module:
    """A program cannot change its caller's objects. So this changes copies, and gives them after its outputs."""
    twin = copy.copy(module)
    inner = twin.forward

    @functools.wraps(inner)
    def forward(*args: Any, **kwargs: Any) -> Any:
        call = _with_own_objects((args, kwargs))
        return inner(*call[0], **call[1]), *map(pytree.tree_leaves(call).__getitem__, changed)

    twin.forward = forward
    return twin


def _dynamic_shapes(whole: Part, visit: Visit, options: Options) -> Any:
    """A trace of the whole model shows which of the submodule's sizes follow the dynamic ones."""
    traced: list[Any] = []

    def begin(call: Call) -> None:
        if not traced:
            leaves = pytree.tree_leaves(objects.boxed(call))
            traced.append([tuple(x.shape) if isinstance(x, torch.Tensor) else x for x in leaves])

    with _watching(visit.module, begin, lambda outputs: None):
        names = capture_model(whole.module, whole.args, whole.kwargs, whole.dynamic_shapes, options).facts.names
    leaves, tree = pytree.tree_flatten(objects.boxed(visit.call))
    if not traced or len(traced[0]) != len(leaves):
        raise UnsupportedError(f"a trace of the model does not call {visit.path} as eager does; fix the sizes instead")

    def spec(size: Any) -> Any:
        if isinstance(size, tuple):
            return {axis: dim for axis, dim in enumerate(map(spec, size)) if dim is not None} or None
        is_dynamic = isinstance(size, torch.SymInt) and not isinstance(expression(size), int)
        return names.get(expression(size), Dim.DYNAMIC) if is_dynamic else None

    specs = [*map(spec, traced[0])]
    args, kwargs = _opened(tree.unflatten(specs))
    return any(specs) and dict(inspect.signature(visit.module.forward).bind(*args, **kwargs).arguments)


def _opened(nest: Any) -> Any:
    """The spec of an object is a list."""
    return pytree.tree_map_only(
        objects.Box, lambda box: _opened(list(box.values)), nest, is_leaf=lambda each: type(each) is objects.Box
    )
