"""The .pmx file: a saved Program, perhaps with examples. docs/formats.md specifies it."""

from .file import read, write

__all__ = ["read", "write"]
