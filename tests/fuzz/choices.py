"""Random choices made from one primitive, so that hypothesis can shrink them. Simpler options come first."""

from itertools import cycle


class Choices:
    def __init__(self, below):
        self.below = below  # gives an integer from 0 up to, but not including, its argument

    @staticmethod
    def from_bytes(entropy):
        stream = cycle(entropy)
        return Choices(lambda count: next(stream) * count // 256)

    def between(self, low, high):
        return low + self.below(high - low + 1)

    def chance(self, percent):
        return self.below(100) >= 100 - percent

    def pick(self, options):
        return options[self.below(len(options))]

    def weighted(self, weights):
        return self.pick([option for option, weight in weights.items() for _ in range(weight)])

    def shuffled(self, items):
        rest = list(items)
        return [rest.pop(self.below(len(rest))) for _ in items]

    def some(self, items, low, high):
        """From `low` to `high` of the items, in their order."""
        kept = self.shuffled(range(len(items)))[: self.between(low, high)]
        return [items[position] for position in sorted(kept)]
