"""Forms of large ops that XLA's CPU back end runs faster. Only our own runtime sees them, once all shapes are static.

Each gives what the op in the dumped module gives, but for the order of a sum and the free signs of a factorisation.
"""

from typing import Any

from fxhlo.backends.forms import blocks, convolutions, fusion, lapack, pointwise, products, reductions, sorting
from fxhlo.transforms import editing
from fxhlo_maps.hlo.builder import run_passes


def before_rounding(module: Any) -> None:
    """Those that read floats as bits, and so need no help to keep subnormal numbers."""
    _rewrite(module, {"sort": sorting.sort, "reduce": sorting.extreme})


def after_rounding(module: Any) -> None:
    """The others. A sum of products is one that a kernel may fuse as it likes."""
    blocks.split_into_blocks(module)
    _rewrite(
        module,
        {
            "while": lapack.kernel,
            "convolution": convolutions.convolution,
            "dot_general": products.dot_general,
            "reduce": reductions.short_sum,
            "rsqrt": pointwise.rsqrt,
        },
    )
    fusion.store_sums(module)
    fusion.store_repeated(module)


def _rewrite(module: Any, rewrites: dict[str, editing.Rewrite]) -> None:
    def if_static(operation: Any, *operands: Any) -> Any:
        is_static = all(each.type.has_static_shape for each in (*operation.operands, *operation.results))
        return rewrites[operation.name.removeprefix("stablehlo.")](operation, *operands) if is_static else None

    editing.rewrite(module, dict.fromkeys(rewrites, if_static))
    run_passes(module, "trivial-dce")
