"""The private parts of torch that tracing needs: fake tensors, symbolic sizes, and the hooks of an export."""

import contextlib
import functools
import logging
import math
import threading
import traceback
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, UnsupportedOperatorException
from torch.fx._lazy_graph_module import _use_lazy_graph_module
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, ShapeEnv
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

from fxhlo.adapters import fake_results
from fxhlo.adapters.patching import assigned, intercepted
from fxhlo_maps import schemas
from fxhlo_maps.hlo import sizes

__all__ = ["FakeTensor", "TorchDispatchMode", "UnsupportedOperatorException", "pytree"]

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
GUARD_FUNCTIONS = {**SYMPY_INTERP, "math": math, "inf": math.inf}
TRACED = (FakeTensor, *SYMBOLIC)
# The attributes in which a module keeps its weights and its submodules.
BUFFERS = "_buffers"
MODULE_TABLES = ("_parameters", BUFFERS, "_modules")
Range = tuple[int | None, int | None]


def one_trace_at_a_time() -> contextlib.AbstractContextManager[Any]:
    """Torch keeps its tracing flags, its patches and its kernels for the whole process.

    This is Dynamo's own lock, because each of us calls the other, and two locks could be taken in either order.
    """
    from torch._dynamo.convert_frame import compile_lock

    return compile_lock


def expression(number: Any) -> Any:
    """A `SymInt` or its kin as a sympy expression, and anything else as it is."""
    return sizes.plain(number.node.expr) if isinstance(number, SYMBOLIC) else number


def example_value(number: Any) -> Any:
    """What a number was in the example call, or None if it came from data. Adds no guard."""
    return number.node.hint if isinstance(number, SYMBOLIC) else number


def is_same_size(a: Any, b: Any) -> bool:
    """As expressions, which adds no guard."""
    return expression(a) == expression(b)


def is_same_view(a: torch.Tensor, b: torch.Tensor) -> bool:
    layouts = ([x.storage_offset(), *x.shape, *x.stride()] for x in (a, b))
    return a.untyped_storage() is b.untyped_storage() and all(map(is_same_size, *layouts))


def shape_env_of(number: torch.SymInt) -> ShapeEnv:
    return number.node.shape_env


def ranges_of(ranges: Mapping[Any, ValueRanges]) -> dict[sympy.Symbol, Range]:
    return {
        symbol: (int(span.lower) if span.lower.is_Integer else None, int(span.upper) if span.upper.is_Integer else None)
        for symbol, span in ranges.items()
        if isinstance(symbol, sympy.Symbol) and symbol.is_integer
    }


def least_sizes(program: torch.export.ExportedProgram) -> dict[sympy.Expr, int]:
    return {size: int(span.lower) for size, span in program.range_constraints.items() if span.lower.is_Integer}


def traced_guards(shape_env: ShapeEnv) -> list[Any]:
    return [sizes.plain(shape_env.replace(guard.expr)) for guard in shape_env.guards]


def knows_its_guards(shape_env: ShapeEnv) -> bool:
    """False for a program read from a file, which keeps its guards as Python source."""
    return bool(shape_env.var_to_sources)


def guard_source(program: torch.export.ExportedProgram) -> list[str]:
    return list(program._guards_code)


def dim_names(shape_env: ShapeEnv) -> dict[Any, str]:
    """The user's `Dim`s, such as "2*n", by the expression that stands for each."""
    return {
        shape_env.replace(symbol): shape_env.source_name_to_debug_name[source.name]
        for symbol, sources in shape_env.var_to_sources.items()
        for source in sources
        if source.name in shape_env.source_name_to_debug_name
    }


def tree_layout(module: torch.fx.GraphModule) -> Any:
    """The structure of the inputs and outputs that `make_fx` flattened, if it did."""
    return getattr(module.graph._codegen, "pytree_info", None)


def record_stacks(stack_trace: Callable[[], str]) -> None:
    """Give the text that the trace in progress records for each node. No other trace is affected."""
    if mode := get_proxy_mode():
        create = mode.tracer.create_node

        def with_stack(*args: Any, **kwargs: Any) -> torch.fx.Node:
            node = create(*args, **kwargs)
            node.stack_trace = node.stack_trace or stack_trace() or None
            return node

        mode.tracer.create_node, mode.tracer.record_stack_traces = with_stack, False


@contextlib.contextmanager
def shapes_from(kernels: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """Have `kernel(original, *args)` give the fake results of these composite ops, where a trace keeps them whole."""
    key, thread = torch._C.DispatchKey.CompositeImplicitAutograd, threading.get_ident()

    def replaced(op: Any, original: Callable[..., Any]) -> Callable[..., Any]:
        def kernel(*args: Any) -> Any:
            is_unrecorded = threading.get_ident() == thread and get_proxy_mode() is None
            return kernels[op](original, *args) if is_unrecorded else original(*args)

        return kernel

    def install(table: Mapping[Any, Callable[..., Any]]) -> None:
        for op, kernel in table.items():
            op.py_kernels[key] = kernel
            op._dispatch_cache.clear()

    with one_trace_at_a_time():
        originals = {op: op.py_kernels[key] for op in kernels if key in op.py_kernels}
        try:
            install({op: replaced(op, original) for op, original in originals.items()})
            yield
        finally:
            install(originals)


def before_writes(swap: Callable[[torch.Tensor], torch.Tensor]) -> contextlib.AbstractContextManager[None]:
    """In the trace under way, an op that writes to a tensor writes to `swap(tensor)`."""

    def dispatch(original: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and schemas.writes(op):
            written = {each.name for each in schemas.parameters(op) if each.written}
            names = [each.name for each in schemas.parameters(op)]
            given = [*zip(names, args), *(kwargs or {}).items()]
            new = [pytree.tree_map_only(torch.Tensor, swap, x) if name in written else x for name, x in given]
            args, kwargs = tuple(new[: len(args)]), dict(zip(kwargs or {}, new[len(args) :]))
        return original(op, types, args, kwargs or {})

    return intercepted(_fake_mode(), "dispatch", dispatch)


def sparing_real_tensors() -> contextlib.AbstractContextManager[None]:
    """A fake mode really runs `tensor.add_(1)` if the tensor is a plain attribute or a global. Give it a fake."""
    mode = _fake_mode()
    return before_writes(lambda x: x if isinstance(x, FakeTensor) else mode.from_tensor(x, static_shapes=True))


def remembering_results() -> contextlib.AbstractContextManager[None]:
    """For the export under way, which also describes each result for its node."""
    return intercepted(proxy_tensor, "_extract_tensor_metadata", fake_results.remember(_fake_mode()).described)


def current_shape_env() -> ShapeEnv:
    return _fake_mode().shape_env


def _fake_mode() -> Any:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)


def stop_recording_assignments() -> None:
    """For the export under way. Torch would copy each into the outermost module's buffer, one after the other."""
    hooks = torch.nn.modules.module._global_buffer_registration_hooks
    for key, hook in list(hooks.items()):
        if getattr(hook, "__name__", "") == "_map_assigned_buffer_to_proxy":
            del hooks[key]


def global_module_hooks() -> list[Callable[..., Any]]:
    tables = vars(torch.nn.modules.module)
    kinds = ("forward", "forward_pre", "backward", "backward_pre")
    return [hook for kind in kinds for hook in tables[f"_global_{kind}_hooks"].values()]


class FastPath(Exception):
    """A transformer layer is about to call its fused kernel, or to nest its input."""


class _Untraced:
    """`torch` as a transformer layer sees it in eager, up to its fast path."""

    overrides = types.SimpleNamespace(has_torch_function=lambda tensors: False)
    compiler = types.SimpleNamespace(is_compiling=lambda: False)

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    def _nested_tensor_from_mask_left_aligned(self, *args: Any) -> bool:
        return True

    def _nested_tensor_from_mask(self, *args: Any, **kwargs: Any) -> None:
        raise FastPath

    _transformer_encoder_layer_fwd = _native_multi_head_attention = _nested_tensor_from_mask


def stopping_at_fast_path(forward: types.FunctionType) -> Callable[..., Any]:
    """A transformer layer's `forward`, which raises `FastPath` where eager would take it."""
    scope = forward.__globals__ | {"torch": _Untraced(), "_is_make_fx_tracing": lambda: False}
    return types.FunctionType(forward.__code__, scope, None, forward.__defaults__, forward.__closure__)


def around_call(module: torch.nn.Module, function: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """The outermost call of the module becomes `function(call, args, kwargs)`. A hook would show in the model."""
    is_running = False

    def call(original: Callable[..., Any], called: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal is_running
        if is_running or called is not module:
            return original(called, *args, **kwargs)
        is_running = True
        return function(functools.partial(original, module), args, kwargs)

    if type(module).__call__ is not torch.nn.Module.__call__:
        return intercepted(type(module), "__call__", call)
    return assigned(module, "_compiled_call_impl", functools.partial(call, torch.nn.Module._call_impl, module))


def initialise_lazy(layer: torch.nn.Module, args: Any, kwargs: Any) -> None:
    layer._infer_parameters(layer, args, kwargs)


def untraced(function: Any) -> Any:
    """`torch.compiler.assume_constant_result`, without the seconds that importing Dynamo takes."""
    function._dynamo_marked_constant = True
    return function


def is_traced_as_itself(tensor: torch.Tensor) -> bool:
    """Whether a trace keeps what this subclass does: it is a fake already, or it wraps other tensors."""
    return isinstance(tensor, FakeTensor) or is_traceable_wrapper_subclass(tensor)


def forget_history(tensor: torch.Tensor) -> None:
    """Make it a leaf that needs no gradient again. `detach_` refuses a view."""
    if tensor._base is None:
        tensor.detach_()
    else:
        tensor._base.detach_()
        torch._C._swap_tensor_impl(tensor, tensor.detach())


class ShapeSandbox:
    """Fake tensors over the program's symbols, in an environment of our own, so that the caller's gains no guards."""

    def __init__(self, examples: Mapping[sympy.Symbol, int], ranges: Mapping[sympy.Symbol, Range]) -> None:
        self.examples, self.ranges = examples, ranges
        self.env = ShapeEnv(duck_shape=False)
        self.mode = FakeTensorMode(shape_env=self.env, allow_non_fake_inputs=True, allow_fallback_kernels=False)
        fake_results.remember(self.mode)
        # Keeps new symbols for data apart from the program's own.
        self.env.unbacked_symint_counter = self.env.unbacked_symfloat_counter = 10**6

    @contextlib.contextmanager
    def active(self, whole_composites: bool = True) -> Iterator[None]:
        """Below autograd, composite ops such as `matmul` reach a dispatch mode whole."""
        below_autograd = torch._C._AutoDispatchBelowAutograd() if whole_composites else contextlib.nullcontext()
        with one_trace_at_a_time(), torch.no_grad(), self.mode, enable_python_dispatcher(), below_autograd:
            try:
                yield
            finally:
                self.env.pending_fresh_unbacked_symbols.clear()

    def number(self, size: Any) -> Any:
        if not sizes.is_symbolic(size := sizes.plain(size)):
            return size
        for symbol in size.free_symbols - self.env.var_to_range.keys():
            self._declare(symbol)
        known = size.free_symbols <= self.examples.keys()
        hint = sizes.substituted(size, self.examples) if known else None
        if not isinstance(size, sympy.Expr):
            return torch.SymBool(SymNode(size, self.env, bool, hint))
        if size.is_integer:
            return torch.SymInt(SymNode(size, self.env, int, hint))
        return torch.SymFloat(SymNode(size, self.env, float, None if hint is None else float(hint)))

    def _declare(self, symbol: sympy.Symbol) -> None:
        low, high = self.ranges.get(symbol, (0 if symbol.is_nonnegative else None, None))
        self.env.var_to_stack[symbol] = traceback.StackSummary()  # torch's error about a size from data prints it
        if symbol in self.examples:
            self.env.backed_var_to_val[symbol] = sympy.Integer(self.examples[symbol])
            self.env.var_to_sources[symbol] = []
            if self.examples[symbol] >= 2:
                # Like export, take the general path and trust it for 0 and 1, rather than guard against them.
                low = max(low or 0, 2)
        whole = ValueRanges(-int_oo if low is None else low, int_oo if high is None else high)
        self.env._update_var_to_range(symbol, whole if symbol.is_integer else ValueRanges.unknown())

    def guard_count(self) -> int:
        return len(self.env.guards)

    def guards(self) -> list[Any]:
        return [guard.expr for guard in self.env.guards]


def without_generated_code() -> contextlib.AbstractContextManager[Any]:
    """An export writes its graph out as Python after each of its passes. This waits until someone runs it."""
    return _use_lazy_graph_module(True)


def without_autocast() -> contextlib.AbstractContextManager[None]:
    return torch._C._DisableAutocast()


@contextlib.contextmanager
def exporting_quietly() -> Iterator[None]:
    """A failed export logs tracebacks and prints its graph, and another strategy may yet succeed."""
    from torch.export import _trace

    thread = threading.get_ident()
    loggers = [each for name, each in logging.root.manager.loggerDict.items() if name.partition(".")[0] == "torch"]
    handlers = {handler for logger in loggers for handler in getattr(logger, "handlers", ())}

    def is_shown(record: logging.LogRecord) -> bool:
        return record.thread != thread or record.levelno < logging.WARNING  # less than that was asked for

    with contextlib.ExitStack() as undo:
        undo.enter_context(assigned(_trace, "print", lambda *args, **kwargs: None))
        for handler in handlers:
            handler.addFilter(is_shown)
            undo.callback(handler.removeFilter, is_shown)
        yield
