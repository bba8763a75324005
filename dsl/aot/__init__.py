"""Ahead of time: generators, and Programs as C."""
