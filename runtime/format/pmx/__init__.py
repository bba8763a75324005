"""The .pmx file: a saved Program, perhaps with examples. docs/formats.md specifies it."""

from .file import Contents, read, write

__all__ = ["Contents", "read", "write"]
