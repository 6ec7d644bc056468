"""Compares a module with eager PyTorch, and says where they part. See docs/checking.md."""

from fxhlo.checking.checker import check
from fxhlo.checking.report import Report

__all__ = ["Report", "check"]
