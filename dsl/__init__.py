"""Pumice: a language for data-parallel kernels, compiled straight to SPIR-V and run on any Vulkan device.

The public names are listed in `__init__.pyi`. Each is imported on first use, so that loading a saved program imports
no compiler.
"""

import lazy_loader

__version__ = "0.1.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
