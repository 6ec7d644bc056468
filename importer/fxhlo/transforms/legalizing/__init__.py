"""Rewrites a module in the ops that its consumer has. docs/targets.md lists the rewrites."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from fxhlo.lowering import diagnostics
from fxhlo.transforms import editing, quantized_types
from fxhlo.transforms.folding import fold
from fxhlo.transforms.legalizing import control, functions, indexing, products  # noqa: F401 (they fill the table)
from fxhlo.transforms.legalizing.dtypes import dtypes_of
from fxhlo.transforms.legalizing.pairs import PARTS
from fxhlo.transforms.legalizing.search import Search, name_of, outside
from fxhlo_maps import hlo
from fxhlo_maps.errors import UnsupportedError
from fxhlo_maps.hlo.builder import run_passes
from fxhlo_maps.hlo.dtypes import NARROWER
from fxhlo_maps.targets import OpSet

_LINES_SHOWN = 10


class MissingOpsError(UnsupportedError):
    module: Any = None  # with all rewritten that could be


def legalize(module: Any, ops: OpSet, is_dynamic: bool = False) -> None:
    """Edits a module that is folded. Raises one error for all the ops that remain."""
    if not (names := {*map(name_of, outside(ops, module))}):
        return
    if "composite" in names:
        editing.inline_composites(module)
    if names & {"uniform_quantize", "uniform_dequantize", "bitcast_convert"}:
        quantized_types.make_arithmetic(module)
    # Before the rest, so that a loop's counter is a constant by the time that its uses are rewritten.
    steps: dict[str, editing.Rewrite] = {"while": control.unroll, "if": control.run_both_sides}
    for _ in range(2):  # an inner loop's length may follow from the outer one's counter
        editing.rewrite(module, {name: step for name, step in steps.items() if name in names and name not in ops})
    for _ in range(2):  # folding tidies up after the rewrites, and may itself make an op that the set lacks
        fold(module)
        with editing.editing(module):
            search = Search(module, ops, is_dynamic)
            search.visit(module.operation)
    run_passes(module, "trivial-dce")
    if remaining := outside(ops, module):
        error = MissingOpsError(_message(remaining, ops, search.lacking, is_dynamic))
        error.ops, error.module = tuple(dict.fromkeys(f"stablehlo.{name_of(each)}" for each in remaining)), module
        raise error


def _message(remaining: Sequence[Any], ops: OpSet, lacking: Mapping[str, Sequence[str]], is_dynamic: bool) -> str:
    by_name = defaultdict(list)
    for operation in remaining:
        by_name[name_of(operation)].append(operation)
    lines, dtypes = [f"{diagnostics.counted(len(by_name), 'op')} cannot be written in the op set:"], set()
    for name, group in by_name.items():
        its = {dtype for each in group for dtype in dtypes_of(each, name) if not ops.has(name, dtype)}
        dtypes |= its if name in ops else set()
        kinds = f" for {', '.join(sorted(map(hlo.dtype_name, its)))}" if name in ops else ""
        needs = " or ".join(each for each in dict.fromkeys(lacking.get(name, ())) if each != name)
        reason = f": a rewrite would first need {needs}" if needs else ""
        lines.append(f"\nstablehlo.{name}{kinds} ({diagnostics.counted(len(group), 'use')}){reason}")
        sites = [diagnostics.site_of(each.location) for each in group]
        lines += diagnostics.places(sites, min(len({site.source for site in sites}), _LINES_SHOWN))
    advice = {
        "Sizes are dynamic. program.bounded() and program.specialize() give static modules, which need fewer ops.": (
            is_dynamic
        ),
        "A target with narrow=True has no 64-bit types.": not dtypes.isdisjoint(NARROWER),
        "A complex argument or result needs these ops. Pass it through torch.view_as_real.": by_name.keys() & PARTS,
    }
    return "\n".join([*lines, *(f"\n{text}" for text, applies in advice.items() if applies)])
