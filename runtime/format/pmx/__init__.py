"""The .pmx file: a saved Program, perhaps with examples. docs/formats.md specifies it."""

from .file import PmxContents, read, write

__all__ = ["PmxContents", "read", "write"]
