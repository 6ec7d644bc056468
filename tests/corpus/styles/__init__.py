"""The modules keep the habits of the code that they imitate, good or bad."""

import importlib
import pkgutil

for _style in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_style.name}")
