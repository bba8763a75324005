"""Pumice: a language for data-parallel kernels, compiled straight to SPIR-V and run on any Vulkan device.

The public names are listed in `__init__.pyi`. Each is imported on first use, so that loading a saved program imports
no compiler.
"""

import sys
from types import ModuleType

import lazy_loader
from pumice.runtime.garbage import without_cycle_collection as _without_cycle_collection

__version__ = "0.2.0"
_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
# An import makes enough objects to set off a full collection, which beside PyTorch takes longer than the import does.
__getattr__ = _without_cycle_collection()(_load)


class _Package(ModuleType):
    def __setattr__(self, name: str, value: object) -> None:
        """Importing a subpackage must not hide the function of the same name."""
        if name not in ("autoschedule", "tune") or not isinstance(value, ModuleType):
            super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Package
