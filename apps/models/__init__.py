"""Whole networks: a zoo with random weights for tests and benchmarks, and examples to run."""
