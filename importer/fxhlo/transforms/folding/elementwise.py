"""What the elementwise ops give for constants.

Where StableHLO fixes every bit, these are those bits. It leaves the last ones of `exponential` and its kin to the back
end. Those are worked out in `longdouble` and rounded once, so that a module does not depend on who made it.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax.extend.mlir.dialects import stablehlo

from fxhlo.transforms.folding.arrays import is_float


class NotFolded(Exception):
    """The specification does not say what the op gives here, or it is more than we work out."""


def require(condition: Any) -> None:
    if not condition:
        raise NotFolded


def extended(x: np.ndarray) -> np.ndarray:
    """In the widest type of its kind. Integers stay, since they wrap around."""
    if x.dtype.kind == "c":
        require(np.isfinite(x).all())  # back ends differ on these
        return x.astype(np.clongdouble)
    return _widened(x).astype(np.longdouble) if is_float(x) else x


def rounded(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Narrow floats are reached through float32, as in eager."""
    return np.asarray(x).astype(np.float32 if dtype.itemsize == 2 and dtype.kind in "fV" else dtype).astype(dtype)


def _widened(x: np.ndarray) -> np.ndarray:
    return x.astype(np.float32) if x.itemsize == 2 and is_float(x) else x


def _nearest(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: function(*map(extended, operands))


def _divide(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    if x.dtype.kind not in "iu":
        return x / y
    return (x - _remainder(x, y)) // y


def _remainder(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    require(is_float(x) or (y.all() and not ((y == -1) & (x == np.iinfo(x.dtype).min)).any()))
    return np.fmod(x, y)


def _power(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    require(is_float(x) or (y >= 0).all())
    return np.power(extended(x), extended(y))


def _extreme(function: Any, of_bits: Any) -> Callable[..., Any]:
    """-0.0 is less than 0.0."""

    def apply(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        if not is_float(x):
            return function(x, y)
        tie = of_bits(x.view(f"u{x.itemsize}"), y.view(f"u{x.itemsize}")).view(x.dtype)
        return np.where(x == y, tie, function(x, y))

    return apply


def _shift(function: Any, kind: str) -> Callable[..., Any]:
    return lambda x, by: function(x.view(f"{kind}{x.itemsize}"), by.view(f"{kind}{x.itemsize}")).view(x.dtype)


def _half_away(x: np.ndarray) -> np.ndarray:
    return np.copysign(np.trunc(x) + np.where(abs(x - np.trunc(x)) >= 0.5, np.sign(x), 0), x)


_MIRRORS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "subtract": np.subtract,
    "negate": np.negative,
    "real": np.real,
    "imag": np.imag,
}
_NEAREST = {
    "exponential": np.exp,
    "exponential_minus_one": np.expm1,
    "log": np.log,
    "log_plus_one": np.log1p,
    "sine": np.sin,
    "cosine": np.cos,
    "tan": np.tan,
    "tanh": np.tanh,
}
_maximum, _minimum = _extreme(np.maximum, np.bitwise_and), _extreme(np.minimum, np.bitwise_or)
_REAL: dict[str, Callable[..., Any]] = {
    **_MIRRORS,
    **{name: _nearest(function) for name, function in (_NEAREST | {"cbrt": np.cbrt, "atan2": np.arctan2}).items()},
    "multiply": np.multiply,
    "divide": _divide,
    "remainder": _remainder,
    "power": _power,
    "maximum": _maximum,
    "minimum": _minimum,
    "clamp": lambda low, x, high: _minimum(_maximum(x, low), high),
    "abs": np.abs,
    "sign": lambda x: np.where(x == 0, x, np.sign(x)),
    "floor": np.floor,
    "ceil": np.ceil,
    "round_nearest_even": np.rint,
    "round_nearest_afz": _half_away,
    "is_finite": np.isfinite,
    "sqrt": np.sqrt,
    # Eager rounds the root, and gives 0 as soon as the exponential overflows.
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "logistic": lambda x: 1 / (1 + np.exp(-extended(x)).astype(x.dtype)),
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shift_left": _shift(np.left_shift, "u"),
    "shift_right_logical": _shift(np.right_shift, "u"),
    "shift_right_arithmetic": _shift(np.right_shift, "i"),
    "complex": lambda x, y: np.stack(np.broadcast_arrays(x, y), -1).view(f"c{2 * x.itemsize}")[..., 0],
}
_COMPLEX = _MIRRORS | {
    name: _nearest(function)
    for name, function in (_NEAREST | {"multiply": np.multiply, "divide": np.divide, "abs": np.abs}).items()
}
_COMPARISONS = {
    "EQ": np.equal,
    "NE": np.not_equal,
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
}
NAMES = {*_REAL, "compare", "select", "convert", "bitcast_convert"}


def apply(operation: Any, name: str, dtype: np.dtype, *operands: np.ndarray) -> np.ndarray:
    """The operands may have any shapes that broadcast together."""
    x = operands[0]
    if name == "select":
        return np.where(*operands)
    if name == "bitcast_convert":
        require(x.itemsize == dtype.itemsize and np.dtype(bool) not in (x.dtype, dtype))
        return x.view(dtype)
    require(all(each.kind in "biu" or each.itemsize > 1 for each in (x.dtype, dtype)))  # float8 overflows in many ways
    if name == "convert":
        return _convert(_widened(x), dtype)
    if name == "compare":
        direction = stablehlo.ComparisonDirectionAttr(operation.attributes["comparison_direction"]).value
        require("compare_type" not in operation.attributes or "TOTAL" not in str(operation.attributes["compare_type"]))
        return np.asarray(_COMPARISONS[direction](*map(_widened, operands)))
    table = _COMPLEX if x.dtype.kind == "c" else _REAL
    require(name in table)
    result = np.asarray(table[name](*map(_widened, operands)))
    require(x.dtype.kind != "c" or name in _MIRRORS or np.isfinite(result).all())
    return result if result.dtype == dtype else rounded(result, dtype)


def _convert(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    require(x.dtype.kind != "c" or dtype.kind == "c")
    if is_float(x) and dtype.kind in "iu":
        whole = np.trunc(x.astype(np.float64))
        require(((whole >= np.iinfo(dtype).min) & (whole < float(np.iinfo(dtype).max + 1))).all())
    return rounded(x, dtype)
