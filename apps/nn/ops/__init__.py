"""The operator library, one file to a family. It needs no PyTorch, but follows its names and its semantics."""

import importlib
import pkgutil

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f".{_family.name}", __name__)
