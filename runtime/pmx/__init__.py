"""The .pmx file: a saved Program, perhaps with examples. docs/formats.md specifies it."""

from .file import Contents, load, read, write

__all__ = ["Contents", "load", "read", "write"]
