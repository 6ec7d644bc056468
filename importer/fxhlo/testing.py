"""For users' own test suites."""

from collections.abc import Mapping, Sequence
from typing import Any

from fxhlo.api import check
from fxhlo.checking.report import Report

__all__ = ["assert_matches"]


def assert_matches(model: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None, **options: Any) -> Report:
    """Run `fxhlo.check` with these arguments, and raise an AssertionError that holds the report unless it passes."""
    __tracebackhide__ = True  # pytest then points at the caller
    report = check(model, args, kwargs, **options)
    if not report.ok:
        raise AssertionError(str(report))
    return report
