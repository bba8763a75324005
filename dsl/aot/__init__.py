"""Ahead of time: generators, bundles, and Programs as C."""

from pumice.runtime.bundle import verify
from pumice.runtime.examples import Example

from .c_project import runtime_directory, write_c

__all__ = ["Example", "runtime_directory", "verify", "write_c"]
