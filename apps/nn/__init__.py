"""Neural networks: an operator library in the language, and the import of PyTorch models.

The public names are listed in `__init__.pyi`. Only those that take a model need PyTorch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
