"""Ahead of time: generators, bundles, and Programs as C."""

from pumice.runtime.execution.bundle import verify
from pumice.runtime.format.examples import Example

from .c_project import runtime_directory, write_c

__all__ = ["Example", "runtime_directory", "verify", "write_c"]
