"""The algebra of sizes agrees with Python's integers."""

import operator
import random

from pumice.apps.nn.importer.symbols import evaluate
from pumice.apps.onnx import sizes

_STEPS = [(operator.add,) * 2, (operator.sub,) * 2, (sizes.smaller, min), (sizes.larger, max)]


def test_random_sizes_keep_their_values_and_bounds():
    draw, facts = random.Random(0), sizes.SizeFacts()
    symbols = [facts.new_symbol(name, 1) for name in "ab"]
    points = [dict(zip(symbols, (draw.randint(1, top), draw.randint(1, top)))) for top in (1, 2, 3, 9, 40, 500)]
    for _ in range(40):
        pool = [(symbol, [point[symbol] for point in points]) for symbol in symbols]
        for _ in range(6):
            number = draw.randint(1, 8)
            (a, left), (b, right) = draw.choice(pool), draw.choice([*pool, (number, [number] * len(points))])
            steps = _STEPS + [(operator.mul,) * 2] + [(sizes.floor_div, operator.floordiv)] * 4 * (sizes.least(b) > 0)
            symbolic, plain = draw.choice(steps)
            size, values = sizes.normal(symbolic(a, b)), list(map(plain, left, right))
            assert [size if isinstance(size, int) else evaluate(size, point) for point in points] == values
            assert sizes.least(size) <= min(values)
            pool.append((size, values))
