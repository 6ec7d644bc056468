"""Conditions on data that eager raises for and XLA does not."""

from collections.abc import Callable

from fxhlo_maps.hlo.value import Value


def check(holds: Callable[[], Value], problem: str) -> None:
    """State that eager raises `problem` unless every element of `holds()` is true.

    A module built without run-time checks assumes it, and never calls `holds`.
    """
