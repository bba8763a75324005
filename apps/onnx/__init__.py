"""Runs ONNX models on Vulkan, without PyTorch. The public names are listed in `__init__.pyi`.

files    opens a model, and `survey` lists what Pumice lacks for it
reader   walks the nodes; `table` has the reader of each operator, and `ops` fills it
builder  makes the graph that the importer's passes work on, while `sizes` and `on_host` follow the shapes
plans    compiles and runs that graph for a `session`, and `building` makes it one program
"""

from importlib.util import find_spec
from typing import Any

import lazy_loader
from pumice import UnsupportedError

_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


class MissingOnnxError(UnsupportedError, ModuleNotFoundError):
    """A name was used where the packages that it needs aren't installed."""


def __getattr__(name: str) -> Any:
    if name in __all__ and not (find_spec("onnx") and find_spec("sympy")):
        raise MissingOnnxError(
            "Reading an ONNX model needs onnx and SymPy. Install them with `pip install onnx sympy`."
        )
    return _load(name)
