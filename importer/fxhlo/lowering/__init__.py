"""From a prepared FX graph to a StableHLO module."""

from fxhlo.lowering.main import Lowered, lower

__all__ = ["Lowered", "lower"]
