"""The operator library, with one file for each family of operators.

It follows PyTorch's names and semantics, but doesn't import PyTorch. Importing this package registers every definition.
"""

import importlib
import pkgutil

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f".{_family.name}", __name__)
