"""The targets that can be chosen by name."""

from fxhlo_maps.targets.target import Target
from fxhlo_maps.targets.tiled import TILED

__all__ = ["TARGETS", "Target"]

TARGETS = {"narrow": Target(narrow=True), "tiled": TILED}
