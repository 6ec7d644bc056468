"""The private parts of torch that following a model's own control flow needs."""

import contextlib
import functools
import importlib
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import sympy
import torch
from torch._dispatch.python import no_python_dispatcher
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._library.fake_impl import FakeImplCtx
from torch._prims_common import is_contiguous_or_false
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv
from torch.utils._python_dispatch import _disable_current_modes, is_traceable_wrapper_subclass

from fxhlo.adapters.patching import assigned, intercepted
from fxhlo.adapters.torch_internals import ShapeSandbox

__all__ = ["GuardOnDataDependentSymNode", "is_traceable_wrapper_subclass"]

KERNELS = torch._VF  # what `torch.nn` calls for recurrent layers and packed sequences
LAYER_KERNELS = torch._C._nn
# The functions of `math` that torch has for symbols.
FLOAT_FUNCTIONS = {
    name: lambda x, name=name: getattr(torch, f"_sym_{name}")(torch.sym_float(x))
    for name in "sqrt sin cos tan tanh sinh cosh asin acos atan log2".split()
}
NEEDS_DATA = (GuardOnDataDependentSymNode, DataDependentOutputException, DynamicOutputShapeException)


@contextlib.contextmanager
def in_eager() -> Iterator[None]:
    """Inside a trace, run ops on real tensors."""
    with (
        torch._C.DisableTorchFunction(),
        _disable_current_modes(),
        no_python_dispatcher(),
        temporarily_clear_interpreter_stack(),
        torch._C._DisableAutocast(),
        torch.no_grad(),
        torch._C._PreserveDispatchKeyGuard(),
    ):
        torch._C._set_meta_in_tls_dispatch_include(False)  # a fake kernel that asks a question has set it
        yield


@contextlib.contextmanager
def leaving_transforms() -> Iterator[None]:
    """After an error, torch would stay inside each `vmap` that the block has entered by hand."""
    depth = torch._C._functorch.get_dynamic_layer_stack_depth()
    try:
        yield
    finally:
        torch._C._functorch.pop_dynamic_layer_stack_and_undo_to_depth(depth)


def needs_autograd() -> bool:
    """Whether something that acts on the parts of a composite op is under way."""
    is_transformed = torch._C._functorch.maybe_current_level() is not None
    return is_transformed or torch.autograd.forward_ad._current_level >= 0 or torch._C._is_any_autocast_enabled()


def control_flow(name: str) -> Any:
    """The function that users call for `cond`, `while_loop`, `scan` or `map`."""
    return inspect.unwrap(getattr(importlib.import_module(f"torch._higher_order_ops.{name}"), name))


@contextlib.contextmanager
def calling_marked_regions() -> Iterator[None]:
    """`hints_wrapper` and `nested_compile_region` just call their bodies, as they do in eager."""
    hints, subgraphs = (
        importlib.import_module(f"torch._higher_order_ops.{x}") for x in ("hints_wrap", "invoke_subgraph")
    )

    def hinted(_: Any, op: Any, body_fn: Any, args: Any, kwargs: Any, hints: Any) -> Any:
        return body_fn(*args, **kwargs)

    def nested(_: Any, body: Any, /, *args: Any, **kwargs: Any) -> Any:
        return body(*args, **kwargs)

    with (
        intercepted(hints.HintsWrapper, "__call__", hinted),
        intercepted(subgraphs, "invoke_subgraph_placeholder", nested),
    ):
        yield


def call_functionalised(name: str, op: Any, kwargs: dict[str, Any], copies: list[torch.Tensor]) -> Any:
    """What `auto_functionalized` gives, or its second version, which is to write to these `copies` of its bases."""
    from torch._higher_order_ops.auto_functionalize import auto_functionalized_dense, auto_functionalized_v2_dense

    if name == "auto_functionalized":
        return auto_functionalized_dense(op, **kwargs)
    return auto_functionalized_v2_dense(op, (), **kwargs | {"_all_bases": copies})


def with_symbolic_broadcasts() -> contextlib.AbstractContextManager[None]:
    """`torch.distributions` broadcasts some shapes by a function that takes only plain ints."""
    return intercepted(torch._C, "_infer_size", lambda _, a, b: torch.broadcast_shapes(a, b))


def with_plain_reshapes() -> contextlib.AbstractContextManager[None]:
    """To find a view's strides, torch matches old axes with new ones, and guards on sizes that happen to be equal."""

    def reshaped(original: Any, x: torch.Tensor, shape: Any, allow_copy: bool) -> torch.Tensor:
        is_dynamic = any(isinstance(size, torch.SymInt) for size in (*x.shape, *shape))
        if is_dynamic and is_contiguous_or_false(x):
            return x.as_strided(shape, [math.prod(shape[axis + 1 :]) for axis in range(len(shape))])
        return original(x, shape, allow_copy)

    return intercepted(torch._refs, "_reshape_view_helper_core_alg", reshaped)


def with_counts_from_zero() -> contextlib.AbstractContextManager[None]:
    """A fake kernel such as that of torchvision's `nms` would promise at least 2 results."""
    return intercepted(
        FakeImplCtx, "create_unbacked_symint", lambda _, context, **span: context.new_dynamic_size(**span)
    )


def indexing_under_vmap() -> contextlib.AbstractContextManager[None]:
    """Otherwise torch would read a 0-d index as a number."""
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

    return TransformGetItemToIndex()


def as_scripted(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """In an export, torch calls a scripted method's Python source instead, and gives it `self` twice."""
    with assigned(torch.compiler, "_is_exporting_flag", False):
        return function(*args, **kwargs)


def forget_value(fake: torch.Tensor) -> None:
    """A fake tensor that torch knows the value of would go on giving it after a write in a branch."""
    fake.constant = None


def answering(
    env: ShapeEnv, answer: Callable[[Any, Callable[[], Any]], Any]
) -> contextlib.AbstractContextManager[None]:
    """Each question about a size becomes `answer(expression, ask)`, where `ask()` gives torch's own answer."""

    def evaluate(original: Any, asked: ShapeEnv, node: Any, *args: Any, **kwargs: Any) -> Any:
        ask = functools.partial(original, asked, node, *args, **kwargs)
        return answer(node.expr, ask) if asked is env and kwargs.get("fallback_value") is None else ask()

    return intercepted(ShapeEnv, "evaluate_sym_node", evaluate)


class Saved(NamedTuple):
    ranges: dict[sympy.Symbol, Any]
    axioms: dict[Any, Any]
    divisible: set[Any]


class Facts:
    """What the trace knows of the numbers that come from data. What it learns on one path must not hold on another."""

    def __init__(self, sandbox: ShapeSandbox) -> None:
        self._env, self._mode = sandbox.env, sandbox.mode

    def without_renaming(self) -> contextlib.AbstractContextManager[None]:
        """Torch would write one such number for another in every shape, those of earlier nodes included."""
        rename = self._env._set_replacement

        def unless_from_data(symbol: sympy.Symbol, size: Any, reason: str) -> None:
            if not self.from_data(symbol) and not self.from_data(size):
                rename(symbol, size, reason)

        return assigned(self._env, "_set_replacement", unless_from_data)

    def from_data(self, expression: Any) -> set[sympy.Symbol]:
        return set(getattr(expression, "free_symbols", ())) - self._env.backed_var_to_val.keys()

    def upper_bound(self, size: sympy.Expr) -> int | None:
        bound = self._env.bound_sympy(size).upper
        return int(bound) if bound.is_Integer else None

    def learn(self, condition: sympy.Basic) -> None:
        """One that the graph has a check or a branch for already."""
        self._env.guard_or_defer_runtime_assert(condition, "")
        self.assumed()

    def assumed(self) -> list[Any]:
        """What `torch._check` and its kin have said since the last call of this."""
        groups = self._env.deferred_runtime_asserts
        found = [each.expr for group in groups.values() for each in group]
        groups.clear()
        return found

    def save(self) -> Saved:
        env = self._env
        ranges = {symbol: span for symbol, span in env.var_to_range.items() if self.from_data(symbol)}
        self._mode.epoch += 1  # so that no `item` or `nonzero` is remembered across the edge of a path
        return Saved(ranges, dict(env.axioms), set(env.divisible))

    def restore(self, saved: Saved) -> None:
        env = self._env
        env.var_to_range.update(saved.ranges)
        env.axioms, env.divisible = dict(saved.axioms), set(saved.divisible)
        self.assumed()
        self._mode.epoch += 1
        env._version_counter += 1
        for member in vars(ShapeEnv).values():
            getattr(member, "cache_clear", lambda: None)()
