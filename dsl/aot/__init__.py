"""Working ahead of time: generators, bundles, and Programs as C or SPIR-V files."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
