"""The .pmx file: a saved pipeline or module, perhaps with examples. docs/formats.md specifies it."""

from .file import FileContents, read, write

__all__ = ["FileContents", "read", "write"]
