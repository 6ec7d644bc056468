"""Conditions on data that eager raises for, and StableHLO cannot.

Each is a mark in the module under construction: a custom call that takes one truth value. The importer then either
removes the marks, or turns them into a status.
"""

from collections.abc import Callable

from fxhlo_maps import hlo
from fxhlo_maps.hlo.builder import current
from fxhlo_maps.hlo.value import Value

CHECK = "fxhlo.check"


def check(holds: Callable[[], Value], problem: str) -> None:
    """State that eager raises `problem` unless every element of `holds()` is true.

    A module built without run-time checks assumes it, and never calls `holds`.
    """
    if not makes_checks():
        return
    builder = current()
    site = builder.site
    place = f"in {site.module or 'the top-level module'}, " + (
        f"at {site.brief_source}" if site.file else f"node {site.node}"
    )
    mark_check(holds, f"{site.op}: {builder.worded(problem)}\n  {place}" + (f"\n    {site.code}" if site.code else ""))


def makes_checks() -> bool:
    """Ask once for each check, since those that are skipped are counted."""
    builder = current()
    builder.skipped_checks += not builder.scope.is_checked
    return builder.scope.is_checked


def mark_check(holds: Callable[[], Value], message: str) -> None:
    with current().aside():
        truths = holds()
        hlo.custom_call(CHECK, [hlo.reduce_all(truths, range(truths.rank))], [], {"message": message})
