"""The targets that can be chosen by name."""

from fxhlo_maps.targets.cpu import CPU
from fxhlo_maps.targets.op_set import OpSet, read_ops
from fxhlo_maps.targets.target import Target
from fxhlo_maps.targets.tiled import TILED

__all__ = ["TARGETS", "OpSet", "Target", "read_ops"]

TARGETS = {"cpu": CPU, "narrow": Target(narrow=True), "tiled": TILED}
