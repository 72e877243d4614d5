"""The CPU device: NumPy. Each module here registers its routines for some primitives."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
