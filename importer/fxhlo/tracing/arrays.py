"""NumPy inside a model. An array that comes from a tensor stays one, and `torch._numpy` supplies the ops.

Its functions are not NumPy's in every case. So each call is first rehearsed on both, with made-up values.
"""

import contextlib
import dis
import functools
import math
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from fxhlo.adapters import torch_internals as internals
from fxhlo.adapters import torch_numpy, tracing
from fxhlo.adapters.patching import assigned, intercepted
from fxhlo.capture import locations
from fxhlo.capture.graphs import leaves, type_of
from fxhlo.tracing import numpy_floats
from fxhlo.tracing.joining import NUMBERS
from fxhlo.tracing.plan import Site
from fxhlo.tracing.questions import Questions
from fxhlo_maps import hlo
from fxhlo_maps.errors import UnsupportedError

MAKERS = (np.array, np.asarray)  # which hand no call over to their arguments
# In a plan, this has `np.zeros` and its kin give arrays that can take a tensor's values, and NumPy take tensors.
_BLANK_ARRAYS = Site("numbers", "numpy")
_ON_LISTS = "mean sum std var median max min argmax argmin argsort cumsum".split()  # which look inside no list
_OPERATORS: dict[np.ufunc, Callable[..., Any]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.divide: operator.truediv,
    np.floor_divide: operator.floordiv,
    np.remainder: operator.mod,
    np.power: operator.pow,
    np.equal: operator.eq,
    np.not_equal: operator.ne,
    np.less: operator.lt,
    np.less_equal: operator.le,
    np.greater: operator.gt,
    np.greater_equal: operator.ge,
}
# These keep a size an expression of other sizes.
_ON_NUMBERS = _OPERATORS | {
    np.floor: lambda x: torch.sym_float(math.floor(x)) if isinstance(x, torch.SymFloat) else x,
    np.ceil: lambda x: torch.sym_float(math.ceil(x)) if isinstance(x, torch.SymFloat) else x,
}


class Array(np.lib.mixins.NDArrayOperatorsMixin):
    def __init__(self, tensor: torch.Tensor, paths: Questions) -> None:
        self.tensor, self._paths = tensor, paths

    shape = property(lambda self: tuple(self.tensor.shape))
    ndim = property(lambda self: self.tensor.dim())
    size = property(lambda self: self.tensor.numel())
    dtype = property(lambda self: np.dtype(hlo.numpy_dtype(self.tensor.dtype)))
    T = property(lambda self: self.transpose())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not callable(getattr(np.ndarray, name, None)):
            raise AttributeError(name)
        if name in ("item", "tolist"):
            return getattr(self.tensor, name)

        def method(array: Any, *args: Any, **kwargs: Any) -> Any:
            return getattr(array, name)(*args, **kwargs)

        return lambda *args, **kwargs: _call(self._paths, name, method, method, (self, *args), kwargs)

    def __getitem__(self, index: Any) -> Any:
        part = _call(self._paths, "indexing", operator.getitem, operator.getitem, (self, index), {})
        return part if part.ndim else Array(part.tensor.clone(), self._paths)  # an element is no view

    def __setitem__(self, index: Any, value: Any) -> None:
        _call(self._paths, "indexing", operator.setitem, operator.setitem, (self, index, value), {})

    def __len__(self) -> int:
        return len(self.tensor)

    def __iter__(self) -> Iterator["Array"]:
        return (Array(row if row.dim() else row.clone(), self._paths) for row in self.tensor)

    def __bool__(self) -> bool:
        return bool(self.tensor)

    def __index__(self) -> int:
        return operator.index(self.tensor)

    def __int__(self) -> int:
        return int(self.tensor)

    def __float__(self) -> float:
        return float(self.tensor)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """To torch, NumPy's scalars are numbers, and its arrays can be indices."""
        is_index = getattr(function, "__name__", "") in ("__getitem__", "__setitem__")
        if not is_index and any(type(x) is Array and x.ndim for x in leaves((args, kwargs))):
            return NotImplemented
        args, kwargs = _mapped(
            lambda x: x if type(x) is not Array else x.tensor if x.ndim else x.item(), (args, kwargs)
        )
        return function(*args, **kwargs or {})

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        name = f"{function.__module__}.{function.__name__}"
        return _call(self._paths, name, function, _in_torch(name), args, kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, out: Any = (), **kwargs: Any) -> Any:
        is_operator = ufunc in _OPERATORS and method == "__call__" and any(isinstance(x, torch.Tensor) for x in args)
        if is_operator and not self.ndim:  # which a scalar leaves to the tensor
            return _OPERATORS[ufunc](*(x.item() if x is self else x for x in args))
        name = f"numpy.{ufunc.__name__}" + f".{method}" * (method != "__call__")
        result = _call(self._paths, name, getattr(ufunc, method), _in_torch(name), args, kwargs)
        if not out:
            return result
        if len(out) > 1 or type(out[0]) is not Array:
            raise UnsupportedError("it writes a tensor's values into a real NumPy array. Use a tensor")
        if not out[0].ndim:  # as in `total += 1`, which makes a new scalar
            return result
        out[0].tensor.copy_(result.tensor)
        return out[0]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        paths, recorder = self._paths, self._paths.recorder
        if not recorder.is_fixed(self.tensor):
            paths.keep_symbolic()
            if _BLANK_ARRAYS not in paths.plan.sites | paths.plan.dropped:
                paths.plan.with_numbers.add(_BLANK_ARRAYS)
                paths.plan.add(_BLANK_ARRAYS)
            raise UnsupportedError("it needs a tensor's values as a real NumPy array. Use the same function of torch")
        fixed = recorder.once("array", lambda: paths.constants.value(recorder.reference(self.tensor)))
        with tracing.in_eager():
            return np.array(fixed.numpy(), dtype)


@contextlib.contextmanager
def allowed(paths: Questions) -> Iterator[None]:
    def numpy(original: Any, x: torch.Tensor, *, force: bool = False) -> Array:
        return Array(x.detach(), paths)

    def values(original: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> np.ndarray:
        return Array(x.detach(), paths).__array__(*args, **kwargs)

    def make(original: Any, *args: Any, **kwargs: Any) -> Any:
        """Of what never varies, and of sizes, there can be a real array."""
        is_users = locations.is_users_file(sys._getframe(2).f_code.co_filename)
        given = (x.tensor if type(x) is Array else x for x in leaves(args[:1] if is_users else ()))
        traced = (
            x for x in given if isinstance(x, internals.FakeTensor) or paths.facts.from_data(internals.expression(x))
        )
        if any(map(paths.recorder.varies, traced)):
            return made(paths, original, *args, **kwargs)
        return original(*args, **kwargs)

    def blank(original: Any, *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(2)
        if caller.f_globals["__name__"].startswith("numpy") or not locations.is_users_file(caller.f_code.co_filename):
            return original(*args, **kwargs)
        return Array(torch.tensor(original(*args, **kwargs)), paths)

    def of_list(original: Any, *args: Any, **kwargs: Any) -> Any:
        is_traced = args and type(args[0]) in (list, tuple) and any(type(x) is Array for x in leaves(args[0]))
        return original(*([made(paths, MAKERS[0], args[0]), *args[1:]] if is_traced else args), **kwargs)

    def ufunc(number: Any, *args: Any, **kwargs: Any) -> Any:
        return numpy_floats.marked(_on_symbols(paths, *args, **kwargs))

    with contextlib.ExitStack() as undo:
        undo.enter_context(numpy_floats.kept_in_arithmetic())
        for maker in MAKERS:
            undo.enter_context(intercepted(np, maker.__name__, make))
        for name in ("zeros", "ones", "empty", "full", "eye") if _BLANK_ARRAYS in paths.plan.sites else ():
            undo.enter_context(intercepted(np, name, blank))
        for name in _ON_LISTS if _BLANK_ARRAYS in paths.plan.sites else ():
            undo.enter_context(intercepted(np, name, of_list))
        for name, method in _ON_TENSORS.items() if _BLANK_ARRAYS in paths.plan.sites else ():
            undo.enter_context(assigned(internals.FakeTensor, name, functools.partialmethod(method, paths)))
        for kind in internals.SYMBOLIC:
            undo.enter_context(assigned(kind, "__array_ufunc__", ufunc))
        undo.enter_context(intercepted(internals.FakeTensor, "numpy", numpy))
        undo.enter_context(intercepted(internals.FakeTensor, "__array__", values))
        yield


def _ufunc_of_tensors(
    x: torch.Tensor, paths: Questions, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any
) -> Any:
    caller = sys._getframe(2)  # past `partialmethod`
    if ufunc in _OPERATORS and dis.opname[caller.f_code.co_code[caller.f_lasti]] in ("BINARY_OP", "COMPARE_OP"):
        first, second = args  # NumPy leaves its operators to the tensor
        return _OPERATORS[ufunc](first.item() if isinstance(first, np.generic) else torch.as_tensor(first), second)
    return _function_of_tensors(x, paths, getattr(ufunc, method), (), args, kwargs)


def _function_of_tensors(x: torch.Tensor, paths: Questions, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Some of NumPy's functions give a tensor for a tensor, and some an array. Made-up ones tell which."""
    with tracing.in_eager(), np.errstate(all="ignore"):
        given = _mapped(_real_stand_in, (args, kwargs))
        sample = function(*given[0], **given[1])
    args, kwargs = _mapped(lambda x: Array(x.detach(), paths) if isinstance(x, torch.Tensor) else x, (args, kwargs))
    result = function(*args, **kwargs)
    return result.tensor.to(sample.dtype) if isinstance(sample, torch.Tensor) else result


def _real_stand_in(x: Any) -> Any:
    if type(x) is Array:
        return _real_stand_in(x.tensor).numpy()
    if isinstance(x, internals.FakeTensor):
        return torch.rand([*map(_typical, x.shape)], generator=torch.Generator()).to(x.dtype)
    return _typical(x) if isinstance(x, internals.SYMBOLIC) else x


_ON_TENSORS: dict[str, Any] = {"__array_ufunc__": _ufunc_of_tensors, "__array_function__": _function_of_tensors}


def _on_symbols(paths: Questions, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
    """A NumPy function of a dynamic size, or of a number from data."""
    args = tuple(x.item() if isinstance(x, np.generic | np.ndarray) and not x.ndim else x for x in args)
    are_numbers = all(type(x) in NUMBERS for x in args)
    if are_numbers and ufunc in _ON_NUMBERS and method == "__call__" and not kwargs:
        return _ON_NUMBERS[ufunc](*args)
    symbols = [x for x in args if isinstance(x, internals.SYMBOLIC)]
    if not (
        are_numbers or any(type(x) is Array for x in args) or any(paths.facts.from_data(type_of(x)) for x in symbols)
    ):
        # Beside a real array, a size is as good as a plain number, and what follows may need a real array.
        return getattr(ufunc, method)(*(_plain(x) for x in args), **kwargs)
    name = f"numpy.{ufunc.__name__}" + f".{method}" * (method != "__call__")
    if are_numbers:
        args = tuple(Array(paths.numbers.to_tensor(x), paths) for x in args)
    result = _call(paths, name, getattr(ufunc, method), _in_torch(name), args, kwargs)
    return result.item() if are_numbers else result


def _plain(x: Any) -> Any:
    return {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}.get(type(x), lambda x: x)(x)


def made(paths: Questions, function: Any, *args: Any, **kwargs: Any) -> Any:
    """For `np.array` and `np.asarray`."""
    if not any(isinstance(leaf, (Array, *internals.TRACED)) for leaf in leaves(args)):
        return function(*args, **kwargs)
    args = _mapped(lambda x: Array(x.detach(), paths) if isinstance(x, torch.Tensor) else x, args)
    return _call(paths, function.__name__, function, _in_torch(f"numpy.{function.__name__}"), args, kwargs)


def cast(paths: Questions, kind: Any, *args: Any) -> Any:
    """For `np.uint8` and the other scalar types."""
    return args[0].astype(kind) if len(args) == 1 and type(args[0]) is Array else kind(*args)


def counted(paths: Questions, function: Any, *args: Any, **kwargs: Any) -> Any:
    """For `np.arange`."""
    if kwargs or torch.SymInt not in map(type, args) or not {*map(type, args)} <= {int, torch.SymInt}:
        return function(*args, **kwargs)
    return Array(torch.arange(*args), paths)


def _in_torch(name: str) -> Callable[..., Any]:
    try:
        return operator.attrgetter(name.removeprefix("numpy."))(torch_numpy.functions())
    except AttributeError:
        raise UnsupportedError(f"{name} cannot be traced. Use the same function of torch") from None


def _call(paths: Questions, name: str, numpys: Any, torchs: Any, args: Any, kwargs: Any) -> Any:
    def run(call: Any, dtype: torch.dtype | None) -> Any:
        """With the operands that are not masks or indices in this dtype."""
        wide = [x for x in leaves(call) if isinstance(x, torch.Tensor) and x.dtype != torch.bool]
        is_cast = {*map(id, wide or leaves(call))} if dtype else set()
        given = _mapped(
            lambda x: torch_numpy.Array(x.to(dtype) if id(x) in is_cast else x) if isinstance(x, torch.Tensor) else x,
            call,
        )
        with torch_numpy.as_numpy():
            results = torchs(*given[0], **given[1])
        tensors = _mapped(lambda x: x.tensor if isinstance(x, torch_numpy.Array) else x, results)
        if name.endswith(("percentile", "quantile")) and not np.ndim(args[1] if len(args) > 1 else kwargs["q"]):
            tensors = tensors[0] if tensors.shape[:1] == (1,) else tensors  # torch gives one percentile an axis
        return tensors.to(dtype) if dtype and isinstance(tensors, torch.Tensor) else tensors

    def as_tensor(x: Any) -> Any:
        return x.tensor if type(x) is Array else torch.as_tensor(x) if isinstance(x, np.ndarray | np.generic) else x

    dtype = _rehearsed(name, numpys, run, (args, kwargs))
    results = run(_mapped(as_tensor, (args, kwargs)), dtype)
    return _mapped(lambda x: Array(x, paths) if isinstance(x, torch.Tensor) else x, results)


def _rehearsed(name: str, numpys: Any, run: Callable[..., Any], call: Any) -> torch.dtype | None:
    """The dtype, if any, that torch needs its operands in to give NumPy's results."""
    generator = np.random.default_rng(0)

    def made_up(x: Any) -> Any:
        if type(x) is not Array:
            return _typical(x) if isinstance(x, internals.SYMBOLIC) else x
        shape = [*map(_typical, x.shape)]
        # An index of 0 or 1 fits nearly any axis, and large bytes show an overflow.
        values = generator.uniform(0.1, 2 if x.dtype.itemsize > 1 or x.dtype == bool else 127, shape)
        return np.asarray(values > 1 if x.dtype == bool else values).astype(x.dtype)

    def copies(convert: Callable[[np.ndarray], Any]) -> Any:
        return _mapped(lambda x: convert(np.array(x)) if isinstance(x, np.ndarray | np.generic) else x, arrays)

    arrays = _mapped(made_up, call)
    with tracing.in_eager(), np.errstate(all="ignore"):
        try:
            args, kwargs = copies(np.asarray)
            expected = [torch.from_numpy(np.array(x)) for x in leaves(numpys(*args, **kwargs)) if x is not None]
        except (ValueError, IndexError, np.linalg.LinAlgError):
            return None  # the made-up values do not suit it
        for dtype in (None, *(x.dtype for x in expected[:1])):
            with contextlib.suppress(AssertionError, RuntimeError, TypeError):
                found = [torch.as_tensor(x) for x in leaves(run(copies(torch.from_numpy), dtype)) if x is not None]
                torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3, equal_nan=True)
                return dtype
    raise UnsupportedError(f"torch's ops for {name} give other results than NumPy's here. Use a function of torch")


def _typical(size: Any) -> Any:
    example = internals.example_value(size)
    return 2 if example is None else example


def _mapped(function: Callable[[Any], Any], nest: Any) -> Any:
    """Slices and named tuples keep their kinds."""
    if isinstance(nest, slice):
        return slice(*(_mapped(function, each) for each in (nest.start, nest.stop, nest.step)))
    if isinstance(nest, list | tuple):
        return (list if isinstance(nest, list) else tuple)(_mapped(function, each) for each in nest)
    return {key: _mapped(function, x) for key, x in nest.items()} if isinstance(nest, dict) else function(nest)
