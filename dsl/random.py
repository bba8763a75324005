"""Random numbers that depend only on a seed and an index, so that every schedule and device gives the same ones."""

from .frontend.philox import bits, normal, philox, uniform

__all__ = ["bits", "normal", "philox", "uniform"]
