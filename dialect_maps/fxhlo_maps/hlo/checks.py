"""Conditions on data that eager raises for and XLA does not.

A module with run-time checks computes a status: 0, or the number of the first check that failed. Each block holds its
own, and branches and loops pass it on as one more result.
"""

from collections.abc import Callable

import torch

from fxhlo_maps import hlo
from fxhlo_maps.hlo.builder import current
from fxhlo_maps.hlo.value import Value


def enable_checks() -> None:
    current().scope.status = hlo.as_value(0, torch.int32)


def check(holds: Callable[[], Value], problem: str) -> None:
    """State that eager raises `problem` unless every element of `holds()` is true.

    A module built without run-time checks assumes it, and never calls `holds`.
    """
    builder = current()
    status, site = builder.scope.status, builder.site
    if status is None:
        builder.skipped_checks += 1
        return
    truths = holds()
    place = f"in {site.module or 'the top-level module'}, " + (
        f"at {site.source}" if site.file else f"node {site.node}"
    )
    message = f"{site.op}: {builder.worded(problem)}\n  {place}" + (f"\n    {site.code}" if site.code else "")
    number = builder.checks.setdefault(message, len(builder.checks) + 1)
    passed = hlo.reduce_all(truths, list(range(truths.rank))) if truths.rank else truths
    builder.scope.status = hlo.select(passed | (status != 0), status, hlo.as_value(number, torch.int32))
