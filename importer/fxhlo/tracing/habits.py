"""What ordinary models do with a tensor, and a fake one cannot: test it, loop over it, and assign to its `data`."""

import builtins
import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from fxhlo.adapters import autograd, storage, tracing
from fxhlo.adapters import torch_internals as internals
from fxhlo.adapters.patching import assigned, intercepted, redirected
from fxhlo.adapters.torch_internals import pytree
from fxhlo.capture.graphs import type_of
from fxhlo.capture.predicates import Side, When
from fxhlo.tracing import arrays, constructors, numpy_floats, sparse, syntax, zero_tangents
from fxhlo.tracing.blocks import Items, Span
from fxhlo.tracing.questions import Questions
from fxhlo_maps.errors import UnsupportedError

aten = torch.ops.aten


@contextlib.contextmanager
def allowed(paths: Questions) -> Iterator[None]:
    methods: dict[str, Any] = {
        "__bool__": _truth,
        "__iter__": _rows,
        "tolist": _to_list,
        "item": _item,
        "__format__": _format,
        "__getitem__": _get_item,
        "__setitem__": _set_item,
    }
    paths.recorder.replaced = {op: functools.partial(function, paths) for op, function in _REPLACED.items()}
    paths.recorder.replaced |= dict.fromkeys(
        _SQUEEZES if paths.plan.is_single else (), functools.partial(_squeeze, paths)
    )
    paths.recorder.replaced |= zero_tangents.kernels() if paths.plan.has_autograd else {}
    with contextlib.ExitStack() as undo:
        for name, method in methods.items():
            undo.enter_context(intercepted(internals.FakeTensor, name, functools.partial(method, paths)))
        data = property(Tensor.data.__get__, functools.partial(_assign_data, paths))
        undo.enter_context(assigned(internals.FakeTensor, "data", data))
        undo.enter_context(intercepted(torch.nn.ModuleList, "__getitem__", functools.partial(_pick, paths)))
        for function in (torch.autograd.grad, torch.autograd.backward):
            undo.enter_context(redirected(function, functools.partial(_differentiate, paths)))
        undo.enter_context(intercepted(torch.jit.ScriptModule, "__call__", tracing.as_scripted))
        undo.enter_context(_WholeOps(paths) if not paths.plan.has_autograd else contextlib.nullcontext())
        yield


def _truth(paths: Questions, original: Any, x: Tensor) -> bool:
    if paths.recorder.is_inside or not x.numel() == 1:  # noqa: SIM201, so that torch learns the size
        return original(x)
    return paths.decide(x)


def _are_equal(paths: Questions, a: Tensor, b: Tensor) -> bool:
    return a.dim() == b.dim() and all(m == n for m, n in zip(a.shape, b.shape)) and paths.decide((a == b).all())


def max_pool(*args: Any) -> Tensor:
    """The form without indices would fix a dynamic length."""
    return aten.max_pool1d_with_indices(*args)[0]


def _squeeze(paths: Questions, x: Tensor, axes: Any = None) -> Tensor:
    """A module that must hold for the example has to ask whether a size from data is 1 there."""
    axes = range(x.dim()) if axes is None else [axes] if isinstance(axes, int) else axes
    dropped = {axis % x.dim() for axis in axes if x.dim() and x.shape[axis] == 1}
    return x.view([size for axis, size in enumerate(x.shape) if axis not in dropped])


def _where(paths: Questions, condition: Tensor, *sides: Any) -> Any:
    """Eager still takes bytes for it."""
    return torch.where(condition.bool(), *sides) if condition.dtype == torch.uint8 else NotImplemented


def _drawn(draw: Any, paths: Questions, size: Any, *, generator: Any, **kwargs: Any) -> Any:
    """The form with a generator takes no dynamic size, even for None."""
    return draw(size, **kwargs) if generator is None else NotImplemented


_SQUEEZES = (aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
_REPLACED: dict[Any, Callable[..., Any]] = {
    aten.max_pool1d.default: lambda paths, *args: max_pool(*args),
    **{getattr(aten.where, form): _where for form in ("self", "Scalar", "ScalarSelf", "ScalarOther")},
    **{op.generator: functools.partial(_drawn, op.default) for op in (aten.rand, aten.randn)},
    aten.is_nonzero.default: Questions.decide,
    aten.equal.default: _are_equal,
    aten.allclose.default: lambda paths, *args, **kwargs: paths.decide(torch.isclose(*args, **kwargs).all()),
}


def _item(paths: Questions, original: Any, x: Tensor) -> Any:
    """A truth value keeps its tensor, so that a branch on it needs no casts."""
    number = original(x)
    if isinstance(number, torch.SymBool) and not x.dim() and not paths.recorder.is_inside:
        paths.numbers.remember(number, x.clone())
    return number


def _format(paths: Questions, original: Any, x: Tensor, spec: str) -> str:
    """Most such text is only a message, so its number is fixed only as a last resort."""
    is_known = paths.plan.knows_sizes and not x.dim() and x.dtype in (torch.int32, torch.int64)
    return format(int(x.item()), spec) if is_known else original(x, spec)


def _set_item(paths: Questions, original: Any, x: Tensor, index: Any, value: Any) -> None:
    """Torch would want a plain int of an index that is a 0-d tensor."""

    def number(each: Any) -> Any:
        if isinstance(each, slice):
            return slice(*map(number, (each.start, each.stop, each.step)))
        is_number = isinstance(each, Tensor) and not each.dim() and each.dtype in (torch.int32, torch.int64)
        return each.item() if is_number else each

    index = _with_masks(index)
    original(x, tuple(map(number, _with_tensors(index))) if isinstance(index, tuple) else number(index), value)


def _get_item(paths: Questions, original: Any, x: Tensor, index: Any) -> Tensor:
    index = _with_masks(index)
    return original(x, _with_tensors(index) if isinstance(index, tuple) else index)


def _with_tensors(index: tuple[Any, ...]) -> tuple[Any, ...]:
    """For the lists of traced numbers in it."""
    return tuple(torch.tensor(each) if _holds_traced(each) else each for each in index)


def _holds_traced(nest: Any) -> bool:
    items = pytree.tree_leaves(nest) if isinstance(nest, list | tuple) else ()
    return any(isinstance(each, (internals.FakeTensor, *internals.SYMBOLIC)) for each in items)


def _with_masks(index: Any) -> Any:
    """Eager still takes bytes for a mask, as torch did before it had bools, and a range for an index."""
    if type(index) is tuple:
        return tuple(map(_with_masks, index))
    if type(index) is Span:
        return torch.arange(*index.bounds)
    return index.bool() if isinstance(index, Tensor) and index.dtype == torch.uint8 else index


def _items(paths: Questions, x: Tensor, item: Callable[[int], Any]) -> Items | None:
    bound = paths.bound(x.shape[0]) if x.dim() and paths.plan.may_have_items and not paths.plan.is_single else None
    paths.plan.has_items |= bool(bound)
    return Items(x.shape[0], bound, item) if bound else None


def _rows(paths: Questions, original: Any, x: Tensor) -> Iterator[Tensor]:
    if x.dim() and isinstance(x.shape[0], torch.SymInt):
        items = _items(paths, x, x.__getitem__)
        return iter([x[index] for index in range(x.shape[0])] if items is None else items)
    return original(x)


def _to_list(paths: Questions, original: Any, x: Tensor) -> Any:
    if not x.dim():
        return x.item()
    if (items := _items(paths, x, lambda index: x[index].tolist())) is not None:
        return items
    return [x[index].tolist() for index in range(x.shape[0])]


def _pick(paths: Questions, original: Any, modules: torch.nn.ModuleList, index: Any) -> Any:
    """One of several experts, by a number from data."""
    index = index.item() if isinstance(index, Tensor) else index
    if paths.facts.from_data(type_of(index)) and (region := paths.forking()):
        region.allowance += len(modules)
        for at in range(len(modules)):
            if (index == at) | (index == at - len(modules)):
                return original(modules, at)
        return original(modules, len(modules))  # which raises
    return original(modules, index)


def _assign_data(paths: Questions, x: Tensor, new: Tensor) -> None:
    """As a write. In eager, earlier views of `x` would keep the old values, and `new` would share its memory."""
    recorder = paths.recorder
    if type_of(x) != type_of(new):
        if storage.storage_identity(x) in recorder.sharing.sources or recorder.when:
            raise UnsupportedError(
                f"it assigns a {type_of(new)} to the `data` of a {type_of(x)}, which must keep its type"
            )
        node = recorder.reference(new := new.detach())
        with autograd.unrecorded():
            Tensor.data.__set__(x, new)
        recorder.rebind(x, node)
        return
    if isinstance(new, internals.FakeTensor) and internals.is_same_view(x, new):  # as after `x.data *= mask`
        return
    memory = storage.storage_identity(x)
    views = [each for each in recorder.alive if each is not x and storage.storage_identity(each) == memory]
    x.data.copy_(new.detach().clone())
    recorder.sharing.outdate(views, _refuse_sharing)
    recorder.sharing.link(x, [new] if isinstance(new, internals.FakeTensor) else [], _refuse_sharing)


def _refuse_sharing() -> NoReturn:
    raise UnsupportedError("it relies on which tensors share memory after an assignment to `data`; use `copy_`")


def _differentiate(paths: Questions, original: Callable[..., Any], outputs: Any, *args: Any, **kwargs: Any) -> Any:
    """Each step of the backward pass runs under the sides that its forward op did."""
    recorder = paths.recorder
    if not paths.plan.has_autograd:
        paths.plan.use_autograd()
    if not recorder.scopes:
        return original(outputs, *args, **kwargs)
    outer, crossed = recorder.when, recorder.crosses_sides
    with contextlib.ExitStack() as undo:
        steps = {step: recorder.when_of_step(number) for step, number in autograd.steps_behind(outputs).items()}
        recorder.sometimes |= _reached_sometimes(steps, {*paths.settled, *(side.number for side in outer)})
        for step, sides in steps.items():
            if len(sides) > len(outer) and sides[: len(outer)] == outer:
                undo.enter_context(step.register_prehook(lambda _, sides=sides: setattr(recorder, "when", sides)))
                undo.enter_context(step.register_hook(lambda *_: setattr(recorder, "when", outer)))
        recorder.crosses_sides = True
        try:
            return original(outputs, *args, **kwargs)
        finally:
            recorder.when, recorder.crosses_sides = outer, crossed


def _reached_sometimes(steps: Mapping[Any, When], settled: Collection[int]) -> set[int]:
    """The leaves that are used only in branches, and not on all their sides."""
    uses: defaultdict[int, set[When]] = defaultdict(set)
    for step, sides in steps.items():
        for leaf in autograd.leaves_after(step):
            uses[storage.identity(leaf)].add(tuple(side for side in sides if side.number not in settled))

    def covers(found: Collection[When]) -> bool:
        def under(side: Side) -> list[When]:
            return [each[1:] for each in found if each[0] == side]

        numbers = {each[0].number for each in found if each}
        return () in found or any(all(covers(under(Side(n, taken))) for taken in (True, False)) for n in numbers)

    return {leaf for leaf, found in uses.items() if not covers(found)}


class _WholeOps(torch.overrides.TorchFunctionMode):
    """Notices when composite ops cannot stay whole after all."""

    def __init__(self, paths: Questions) -> None:
        super().__init__()
        self._plan = paths.plan

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if tracing.needs_autograd():
            self._plan.use_autograd()
        return function(*args, **kwargs or {})


def symbolic(paths: Questions, function: Any) -> Any:
    """The like of `int`, `len` and their kin that gives a symbol for a symbol."""
    kind = _SYMBOLIC.get(function) if isinstance(function, type | type(len)) else None
    return function if kind is None else functools.partial(kind, paths, function)


def _number(x: Any) -> Any:
    return x.item() if isinstance(x, internals.FakeTensor | arrays.Array) else numpy_floats.marked(x, False)


def _converting(convert: Callable[[Any], Any]) -> Callable[..., Any]:
    def call(paths: Questions, function: Any, *args: Any, **kwargs: Any) -> Any:
        number = _number(args[0]) if len(args) == 1 and not kwargs else None
        if isinstance(number, torch.SymBool):
            number = paths.numbers.to_tensor(number).long().item()
        return convert(number) if isinstance(number, internals.SYMBOLIC) else function(*args, **kwargs)

    return call


def _test(name: str, number: Any) -> bool:
    return bool(getattr(torch.scalar_tensor(number, dtype=torch.float64), name)())


def _by_tensor(name: str, paths: Questions, function: Any, *args: Any) -> Any:
    """A function of `math` that torch has only for tensors."""
    args = tuple(map(_number, args))
    if not any(isinstance(each, internals.SYMBOLIC) for each in args):
        return function(*args)
    x, *others = (torch.scalar_tensor(each, dtype=torch.float64) for each in args)
    result = x.log() / others[0].log() if name == "log" and others else getattr(torch, name)(x, *others)
    are_finite = functools.reduce(torch.logical_and, (each.isfinite() for each in (x, *others)))
    torch._assert_async(result.isfinite() | ~are_finite, f"the model raises an error in math.{name}")
    return result.item()


def _length(paths: Questions, function: Any, x: Any) -> Any:
    if isinstance(x, Items):
        return x.length
    return x.shape[0] if isinstance(x, Tensor | arrays.Array) and len(x.shape) else len(x)


def _range(paths: Questions, function: Any, *args: Any) -> Any:
    bound = paths.bound(count := _number(args[0])) if len(args) == 1 else None
    if bound:
        return Items(count, bound, int)
    is_dynamic = torch.SymInt in map(type, args) and {*map(type, args)} <= {int, torch.SymInt}
    return Span(*args) if is_dynamic and not any(paths.facts.from_data(type_of(x)) for x in args) else range(*args)


def _extreme(pair: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def call(paths: Questions, function: Any, *args: Any, **kwargs: Any) -> Any:
        are_alike = {*map(type, args)} <= {int, torch.SymInt} or {*map(type, args)} <= {float, torch.SymFloat}
        return functools.reduce(pair, args) if are_alike and len(args) > 1 and not kwargs else function(*args, **kwargs)

    return call


_SYMBOLIC: dict[Any, Callable[..., Any]] = {
    int: _converting(torch.sym_int),
    float: _converting(torch.sym_float),
    **{getattr(math, name): _converting(function) for name, function in tracing.FLOAT_FUNCTIONS.items()},
    **{getattr(math, name): _converting(functools.partial(_test, name)) for name in ("isnan", "isinf", "isfinite")},
    builtins.len: _length,
    range: _range,
    builtins.min: _extreme(torch.sym_min),
    builtins.max: _extreme(torch.sym_max),
    **dict.fromkeys(arrays.MAKERS, arrays.made),
    **{getattr(np, name): arrays.cast for name in syntax.CASTS},
    np.arange: arrays.counted,
    **{getattr(torch, name): constructors.constructed for name in syntax.CONSTRUCTORS},
    **{getattr(torch.sparse, f"{kind}Tensor"): sparse.constructed for kind in ("Float", "Double")},
    **{getattr(math, name): functools.partial(_by_tensor, name) for name in syntax.TENSOR_FUNCTIONS},
}
