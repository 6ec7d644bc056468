"""The rules, one file for each family of ops. A new file here is found by itself."""

import importlib
import pkgutil

from fxhlo_maps.registry import RULES

__all__ = ["RULES"]

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
