"""One planner for each primitive: it picks kernels, tiles and grids for the layouts it is given."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
