"""Where a trace would part from eager without a word, has it follow eager, or refuses."""

import contextlib
import functools
import itertools
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch.autograd import forward_ad
from torch.nn.attention.flex_attention import flex_attention

from fxhlo.adapters import shape_env, tracing
from fxhlo.adapters import torch_internals as internals
from fxhlo.adapters.patching import intercepted, redirected
from fxhlo.adapters.torch_internals import pytree
from fxhlo.capture import general_forms, locations, transformer_layers
from fxhlo.capture.graphs import leaves
from fxhlo.signature.input_rules import why_not_plain
from fxhlo_maps.errors import UnsupportedError
from fxhlo_maps.hlo import sizes

aten = torch.ops.aten


@contextlib.contextmanager
def as_in_eager() -> Iterator[None]:
    changes = (
        transformer_layers.as_in_eager(),
        general_forms.keeping_sizes(),
        intercepted(internals.FakeTensor, "contiguous", _contiguous),
        intercepted(internals.FakeTensor, "view", _view),
        *(intercepted(internals.FakeTensor, name, shape_env.view_or_copy) for name in ("reshape", "flatten")),
        *(intercepted(internals.FakeTensor, name, _refuse_callback) for name in ("apply_", "map_", "map2_")),
        intercepted(torch, "einsum", _einsum),
        intercepted(torch.nn.Module, "to", functools.partial(_converted, "to")),
        intercepted(torch.nn.Module, "float", functools.partial(_converted, "float")),
        intercepted(torch.SymFloat, "__ne__", functools.partial(_with_itself, operator.ne)),
        intercepted(torch.SymFloat, "__eq__", functools.partial(_with_itself, operator.eq)),
        intercepted(torch.SymBool, "__eq__", functools.partial(_with_a_flag, True)),
        intercepted(torch.SymBool, "__ne__", functools.partial(_with_a_flag, False)),
        intercepted(torch.autograd.profiler.record_function, "__enter__", lambda _, scope: scope),
        intercepted(torch.autograd.profiler.record_function, "__exit__", lambda *_: None),
    )
    with contextlib.ExitStack() as undo:
        for change in changes:
            undo.enter_context(change)
        yield


def _view(original: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
    """A model may catch eager's kind of error."""
    try:
        return original(*args, **kwargs)
    except ValueError as error:
        raise RuntimeError(*error.args) from error


def _refuse_callback(original: Callable[..., Any], *args: Any) -> NoReturn:
    raise UnsupportedError(f"{original.__name__} calls Python on each element; use functions of torch")


def _converted(name: str, original: Callable[..., Any], module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Torch cannot convert fake weights, even to what they are already."""
    weights = [each for each in (*module.parameters(), *module.buffers()) if each.is_floating_point()]
    if not any(isinstance(each, internals.FakeTensor) for each in weights):
        return original(module, *args, **kwargs)
    for weight in {(each.dtype, each.device, each.dim()): each for each in weights}.values():
        converted = getattr(weight.detach(), name)(*args, **kwargs)
        if (converted.dtype, converted.device) != (weight.dtype, weight.device):
            raise UnsupportedError(f"it converts the weights of a {type(module).__name__}; do that before the import")
    return module


def _with_itself(compare: Callable[..., Any], original: Callable[..., Any], a: Any, b: Any) -> Any:
    """`value != value` is a test for NaN, which sympy would answer by itself."""
    if a is not b or not locations.is_users_file(sys._getframe(2).f_code.co_filename):
        return original(a, b)
    return compare(*[torch.scalar_tensor(a, dtype=torch.float64)] * 2).item()


def _with_a_flag(is_equal: bool, original: Callable[..., Any], truth: torch.SymBool, other: Any) -> Any:
    """Sympy cannot reason about `(n > 0) == True`."""
    if type(other) is not bool:
        return original(truth, other)
    return truth if other is is_equal else torch.sym_not(truth)


def _einsum(original: Callable[..., torch.Tensor], *args: Any) -> torch.Tensor:
    """To choose an order for three operands, torch would fix every size. Our rule chooses one itself."""
    is_dynamic = any(isinstance(size, torch.SymInt) for x in leaves(args) for size in getattr(x, "shape", ()))
    with torch.backends.opt_einsum.flags(enabled=False) if is_dynamic else contextlib.nullcontext():
        return original(*args)


def _contiguous(original: Callable[..., torch.Tensor], x: torch.Tensor, **memory_format: Any) -> torch.Tensor:
    """Torch records nothing where it gives `x` itself, although other strides would give a copy."""
    result = shape_env.view_or_copy(original, x, **memory_format)
    if result is not x or isinstance(x, torch.nn.Parameter) or not locations.is_models(sys._getframe(2)):
        return result
    return shape_env.view_or_copy(aten.contiguous.default, aten.alias.default(x), **memory_format)


def refuse_subclasses(owner: torch.nn.Module | None, inputs: Any) -> None:
    """A trace replaces each tensor by a plain fake. It takes apart only those that wrap other tensors."""
    weights = [*owner.named_parameters(), *owner.named_buffers()] if owner is not None else []
    for name, tensor in [*weights, *(("an example input", leaf) for leaf in pytree.tree_leaves(inputs))]:
        if (problem := why_not_plain(tensor)) and not internals.is_traced_as_itself(tensor):
            raise UnsupportedError(f"{name}: {problem}")


@contextlib.contextmanager
def stopping_export() -> Iterator[None]:
    """At what `torch.export` gets wrong or cannot recover from, so that our own tracer takes the model."""

    def refuse(original: Any, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError(f"it calls {original.__name__}")

    def unless_users(original: Any, x: Any, *args: Any) -> Any:
        """It would take the symbol itself for the value, in an `is True` or in a string."""
        is_from_data = x.dtype == torch.bool if isinstance(x, torch.Tensor) else internals.example_value(x) is None
        is_users = is_from_data and locations.is_users_file(sys._getframe(2).f_code.co_filename)
        return refuse(original) if is_users else original(x, *args)

    def unless_fixed(original: Any, number: Any) -> Any:
        """It would tie the module to the sizes that give this same `int`."""
        is_users = locations.is_users_file(sys._getframe(2).f_code.co_filename)
        return refuse(original) if is_users and sizes.is_symbolic(internals.expression(number)) else original(number)

    with contextlib.ExitStack() as undo:
        undo.enter_context(intercepted(internals.FakeTensor, "item", unless_users))
        for kind in (torch.SymInt, torch.SymFloat):
            undo.enter_context(intercepted(kind, "__int__", unless_fixed))
        for kind, name in itertools.product(internals.SYMBOLIC, ("__repr__", "__format__")):
            undo.enter_context(intercepted(kind, name, unless_users))
        for function in (torch.autograd.grad, torch.autograd.backward, forward_ad.enter_dual_level, flex_attention):
            undo.enter_context(redirected(function, refuse))
        undo.enter_context(intercepted(torch, "quantize_per_tensor", refuse))
        undo.enter_context(intercepted(tracing.KERNELS, "_pack_padded_sequence", refuse))
        undo.enter_context(intercepted(torch.nested, "nested_tensor_from_jagged", refuse))
        yield


def refuse_what_export_loses(owner: torch.nn.Module | None) -> None:
    """It keeps a weight that wraps other tensors as if it were a plain one."""
    for module in owner.modules() if owner is not None else ():
        held = (*module.parameters(recurse=False), *module.buffers(recurse=False), *vars(module).values())
        if isinstance(module, torch.jit.ScriptModule) or any(map(is_composite, held)):
            raise UnsupportedError(f"torch.export cannot capture the weights of a {type(module).__name__}")


def is_composite(weight: Any) -> bool:
    """Whether this is a weight that is made of several tensors."""
    if not issubclass(type(weight), torch.Tensor):
        return type(weight) is torch.ScriptObject
    return weight.layout != torch.strided or hasattr(weight, "__tensor_flatten__")


def refuse_scripted_state(owner: torch.nn.Module | None) -> None:
    for path, module in owner.named_modules() if owner is not None else ():
        if isinstance(module, torch.jit.ScriptModule) and "prim::SetAttr" in str(getattr(module, "inlined_graph", "")):
            raise UnsupportedError(
                f"the scripted module {path or 'itself'} assigns to its attributes; import it unscripted"
            )
