"""The rules, one file for each family of ops. A new file here is found by itself."""

import importlib
import pkgutil

from fxhlo_maps.registry import RULES

__all__ = ["RULES"]

for _family in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_family.name)
