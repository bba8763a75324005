"""Random sequences of reads and writes of two buffers and an argument, against eager PyTorch."""

import os
import random

import pytest
from nn.support import nn, torch

ARRAYS = "self.a", "self.b", "given"
PLACES = "[0]", "[1, 2]", "[:, 1:4]", "[:, at]", "[1][at]", "[:, ::2, 1:]", "[-1, :, 3]", "[:, at + 1, :2]", "[...]"
WRITES = [
    "{array}{place} = {value}",
    "{array}{place} += {value}",
    "{array}{place}.mul_(0.5)",
    "{array}.index_copy_(1, at, {other}[:, :2] * 2)",
    "{array}[0].index_add_(0, at, x[0, :2])",
    "{array}.copy_({other} + 1)",
    "{array}.add_({value})",
    "{array}.transpose(1, 2)[0, 1] = {value}",
]
READS = "results.append({array}{place} * 2)", "results.append({array}.clone())", "x = x + {array}.flip(1)"
VALUES = "x.mean()", "{other}.sum() / 40", "{other}[1, at[0], 0] - 1", "3.0"


def random_statements(draw):
    lines = []
    for _ in range(draw.randint(2, 6)):
        names = {"array": draw.choice(ARRAYS), "other": draw.choice(ARRAYS), "place": draw.choice(PLACES)}
        line = draw.choice(draw.choice([WRITES, WRITES, READS]))
        lines.append(line.format(value=draw.choice(VALUES).format(**names), **names))
    return "\n".join(lines)


class Scribbler(torch.nn.Module):
    def __init__(self, statements):
        super().__init__()
        self.statements = statements
        for name in "ab":
            self.register_buffer(name, torch.randn(2, 6, 4))

    def forward(self, x, given, at):
        names = {"self": self, "x": x, "given": given, "at": at, "results": []}
        exec(self.statements, names)
        return names["x"] + 1, *names["results"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("PUMICE_FUZZ_CASES", 24))))
@torch.no_grad()
def test_random_writes(device, seed):
    statements = random_statements(random.Random(seed))
    model, x, given, at = Scribbler(statements), *torch.randn(2, 2, 6, 4), torch.tensor([3, 1])
    example = x, given.clone(), at
    if seed % 2:
        compiled = nn.compile_methods(model, {"forward": example}, fallback=False)["forward"]
    else:
        compiled = nn.compile(model, example, fallback=False)
    ours = device.array(given.numpy()) if seed % 4 < 2 else given.clone()
    for positions in at, torch.tensor([0, 4]):
        found = [
            each if torch.is_tensor(each) else torch.from_numpy(each.numpy())
            for each in (*compiled(x, ours, positions), ours)
        ]
        expected = [*model(x, given, positions), given]
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, msg=statements)
    for name, buffer in compiled.buffers.items():
        torch.testing.assert_close(buffer, model.get_buffer(name), rtol=1e-4, atol=1e-4, msg=statements)
