"""A write to a cache costs a row, and attention over it costs the keys in use, however the model spells them."""

import copy
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pumice as pu
import pytest
from nn.support import nn, relative_error, slow_but, torch
from pumice.apps.nn.importer.pytorch.tensors import to_numpy, to_torch
from pumice.toolkit import Copy, Dispatch

attend = torch.nn.functional.scaled_dot_product_attention
HEADS, DEPTH = 2, 16
DYNAMIC = torch.export.Dim.DYNAMIC


class Cached(torch.nn.Module):
    def __init__(self, step, room=40):
        super().__init__()
        self.step, self.room = step, room
        for name in "k", "v":
            self.register_buffer(name, torch.randn(1, HEADS, room, DEPTH))
        self.register_buffer("stacked", torch.randn(2, 2, 1, HEADS, room, DEPTH))
        self.register_buffer("by_time", torch.randn(2, room, HEADS, DEPTH))

    def forward(self, x, position):
        return self.step(self, x, position)

    def shown(self, positions):
        return torch.arange(self.room) <= positions[:, None]


def positions_from(position, x):
    return torch.arange(x.shape[2]) + position[0]


def index_copy_and_mask(self, x, position):
    at = positions_from(position, x)
    self.k.index_copy_(2, at, x), self.v.index_copy_(2, at, x * 2)
    return attend(x, self.k, self.v, self.shown(at))


def assignment_and_shared_heads(self, x, position):
    at = positions_from(position, x)
    self.k[:, :, at], self.v[:, :, at] = x, x * 2
    return attend(torch.cat([x, -x], 1), self.k, self.v, self.shown(at), enable_gqa=True)


def spelled_out_with_a_window(self, x, position):
    at = positions_from(position, x)
    index = at[:, None].expand(x.shape)
    self.k.scatter_(2, index, x), self.v.scatter_(2, index, x * 2)
    mask = torch.where(self.shown(at) & ~self.shown(at - 6), 0, torch.finfo(x.dtype).min)
    return (x @ self.k.mT * 0.3 + mask).softmax(-1) @ self.v


def stacked_layers(self, x, position):
    at = positions_from(position, x)
    for layer in range(2):
        self.stacked[layer, 0][:, :, at] = x
        self.stacked[layer, 1].index_copy_(2, at, x * 2)
        x = attend(x, self.stacked[layer, 0], self.stacked[layer, 1], self.shown(at))
    return x


def narrowed_by_item(self, x, position):
    start, count = position[0].item(), x.shape[2]
    torch._check(start >= 0)
    torch._check(start + count <= self.room)
    self.k.narrow(2, start, count).copy_(x)
    self.v[:, :, start : start + count] = x * 2
    mask = torch.arange(start + count) <= torch.arange(start, start + count)[:, None]
    return attend(x, self.k.narrow(2, 0, start + count), self.v[:, :, : start + count], mask)


def narrowed_by_an_int(self, x, start):
    end = start + x.shape[2]
    self.by_time[:1, start:end], self.by_time[1:, start:end] = x.transpose(1, 2), x.transpose(1, 2) * 2
    k, v = (self.by_time[n : n + 1, :end].repeat_interleave(2, 2).transpose(1, 2) for n in (0, 1))
    return (torch.cat([x, -x], 1) @ k.mT * 0.3).softmax(-1) @ v


STEPS = [
    index_copy_and_mask, assignment_and_shared_heads, spelled_out_with_a_window, stacked_layers, narrowed_by_item,
    narrowed_by_an_int,
]  # fmt: skip


def call(step, count, position):
    return torch.randn(1, HEADS, count, DEPTH), position if step is narrowed_by_an_int else torch.tensor([position])


def shapes(step):
    return (None, DYNAMIC) if step is narrowed_by_an_int else None


def largest_temporary_or_copy(program):
    """In bytes, and 0 for sizes that only a call tells."""

    def fixed(ref):
        return program.values[ref].operands[0] if program.values[ref].op == "const" else 0

    temporaries = [fixed(each.nbytes) for each in program.buffers if each.kind == "temporary"]
    return max([0, *temporaries, *[fixed(each.nbytes) for each in program.steps if isinstance(each, Copy)]])


@pytest.mark.parametrize("count", [1, pytest.param(9, marks=pytest.mark.slow)])
@pytest.mark.parametrize("step", slow_but(STEPS, 3))
@torch.no_grad()
def test_a_cache_is_written_in_place_and_read_as_far_as_it_is_used(step, count):
    model = Cached(step)
    compiled = nn.compile(model, call(step, count, 3), dynamic_shapes=shapes(step), fallback=False)
    for position in 2, 2 + count, 39 - count:
        inputs = call(step, count, position)
        torch.testing.assert_close(compiled(*inputs), model(*inputs), rtol=1e-4, atol=1e-4)
    for name, buffer in compiled.buffers.items():
        torch.testing.assert_close(buffer, model.get_buffer(name), rtol=1e-4, atol=1e-4)
    assert largest_temporary_or_copy(compiled.program) < model.k.nbytes * max(count / 4, 1)


@pytest.mark.parametrize("step", slow_but(STEPS, 2, 4))
@torch.no_grad()
def test_unused_keys_are_never_read(step):
    """PyTorch would multiply them by 0, which leaves a NaN a NaN."""
    model = Cached(step)
    clean = {name: buffer.clone() for name, buffer in model.named_buffers()}
    for name, buffer in model.named_buffers():
        (buffer[:, 8:] if name == "by_time" else buffer[..., 8:, :]).fill_(torch.nan)
    inputs = call(step, 2, 6)
    found = nn.interpret(model, inputs, dynamic_shapes=shapes(step), fallback=False)(*inputs)
    model.load_state_dict(clean)
    torch.testing.assert_close(found, model(*inputs), rtol=1e-4, atol=1e-4)


def softmax_of(scores, self):
    return scores.softmax(-1) @ self.v


def bias(shown):
    return torch.where(shown, 0, -torch.inf)


def einsums_with_shared_heads(self, x, shown):
    scores = torch.einsum("bhgqd,bhkd->bhgqk", torch.stack([x, -x], 2), self.k).masked_fill(~shown, -torch.inf)
    return torch.einsum("bhkd,bhgqk->bqhgd", self.v, scores.softmax(-1))


def batches_folded(self, x, shown):
    scores = torch.bmm(x[0], self.k[0].mT).view(1, HEADS, -1, self.room) + bias(shown)
    return torch.bmm(scores.view(HEADS, -1, self.room).softmax(-1), self.v[0])


def narrowed_and_capped(self, x, shown):
    length = shown.sum(1).max().item()
    torch._check(length > 0)
    torch._check(length <= self.room)
    scores = torch.einsum("bhqd,bhkd->bhqk", x, self.k[:, :, :length]).tanh()
    return torch.einsum("bhqk,bhkd->bhqd", scores.softmax(-1), self.v[:, :, :length])


def own_softmax(self, x, shown):
    scores = x @ self.k.mT + bias(shown)
    weights = (scores - scores.max(-1, keepdim=True).values).exp()
    return weights / weights.sum(-1, keepdim=True) @ self.v


def with_a_sink(self, x, shown):
    scores = torch.cat([x @ self.k.mT + bias(shown), x[..., :1] + 4], -1)
    return (scores - scores.max(-1, keepdim=True).values).softmax(-1)[..., :-1] @ self.v


SLOPES = torch.tensor([0.1, 0.2])[:, None, None] * torch.arange(40)
SPELLINGS = {
    "capped": lambda s, x, m: softmax_of(((x @ s.k.mT / 5).tanh() * 5).masked_fill(~m, torch.finfo().min), s),
    "scaled_last": lambda s, x, m: softmax_of((x @ s.k.mT).masked_fill(m == 0, -1e9) / 4, s),
    "chosen": lambda s, x, m: softmax_of(torch.where(m, x @ s.k.mT, -torch.inf), s),
    "alibi": lambda s, x, m: softmax_of(x @ s.k.mT - SLOPES + bias(m), s),
    "scaled_cache": lambda s, x, m: attend(x, s.k * SLOPES.mT, s.v, m),
    "repeated": lambda s, x, m: attend(torch.cat([x, -x], 1), s.k.repeat(1, 2, 1, 1), s.v.repeat(1, 2, 1, 1), m),
    "einsums": einsums_with_shared_heads,
    "folded": batches_folded,
    "narrowed": narrowed_and_capped,
    "own_softmax": own_softmax,
    "sink": with_a_sink,
}


@pytest.mark.parametrize("spelling", slow_but(SPELLINGS, 0))
@torch.no_grad()
def test_other_spellings_read_only_the_keys_in_use(spelling):
    def step(self, x, position):
        at = positions_from(position, x)
        self.k.index_copy_(2, at, x), self.v.index_copy_(2, at, x * 2)
        return SPELLINGS[spelling](self, x, self.shown(at))

    model, inputs = Cached(step), call(step, 3, 5)
    expected = copy.deepcopy(model)(*inputs)
    model.k[:, :, 8:] = model.v[:, :, 8:] = torch.nan
    compiled = nn.compile(model, inputs, fallback=False)
    torch.testing.assert_close(compiled(*inputs), expected, rtol=1e-4, atol=1e-4)
    assert largest_temporary_or_copy(compiled.program) < model.k.nbytes / 4


@pytest.mark.slow
@pytest.mark.parametrize("spelling", ["capped", "scaled_last", "chosen", "sink"])
@torch.no_grad()
def test_a_filled_row_that_sees_no_key_is_as_in_pytorch(spelling):
    model, x = Cached(SPELLINGS[spelling]), torch.randn(1, HEADS, 2, DEPTH)
    model.step = lambda self, x, shown: (self.k.add_(1), SPELLINGS[spelling](self, x, shown))[1]
    shown = torch.arange(40) < torch.tensor([[0], [5]])
    torch.testing.assert_close(nn.compile(model, (x, shown))(x, shown), model(x, shown), equal_nan=True)


def test_a_buffer_that_another_object_holds_starts_from_its_own_value():
    """torch.export writes to such a tensor for real."""

    def step(self, x, position):
        return x + self.holder.count.add_(1)

    model, inputs = Cached(step), call(step, 1, 0)
    model.register_buffer("count", torch.tensor(5), persistent=False)
    model.holder = SimpleNamespace(count=model.count)
    assert torch.equal(nn.interpret(model, inputs)(*inputs), inputs[0] + 6) and model.count == 5


@pytest.mark.parametrize("hidden", slow_but([False, -torch.inf, -1e9], 2))
def test_a_row_that_sees_no_key_is_as_in_pytorch(hidden):
    q, k, v = torch.randn(3, HEADS, 1, DEPTH), *torch.randn(2, 3, HEADS, 12, DEPTH)
    shown = (torch.arange(12) < torch.tensor([[0], [5], [12]]))[:, None, None] & (torch.arange(12) != 2)
    mask = shown if hidden is False else torch.where(shown, 0, hidden)
    torch.testing.assert_close(nn.compile(attend, (q, k, v, mask))(q, k, v, mask), attend(q, k, v, mask))


def write_row(cache, row, position):
    cache.index_copy_(0, position, row)
    return row + 1


def test_a_device_array_is_written_where_it_is(monkeypatch):
    cache, row, position = torch.randn(64, 8), torch.randn(1, 8), torch.tensor([5])
    compiled = nn.compile(write_row, (cache, row, position))
    assert largest_temporary_or_copy(compiled.program) < cache.nbytes
    on_device = compiled.device.array(cache.numpy())
    with monkeypatch.context() as patch:
        for method in "numpy", "copy_from":
            patch.setattr(pu.DeviceArray, method, None)
        compiled(on_device, row, position)
    with pytest.raises(IndexError, match="out of range"):
        compiled(on_device, row * 2, torch.tensor([64])).numpy()
    strided = cache.T.contiguous().T
    compiled(strided, row, position)
    write_row(cache, row, position)
    assert np.array_equal(on_device.numpy(), cache) and torch.equal(strided, cache)


WRITES = [
    "self.k[0, 1, position] += x[0, 0]",
    "self.k.index_add_(2, torch.cat([position, position]), torch.cat([x, 2 * x], 2))",
    "self.k[:, :, torch.cat([position, position - 40])] = torch.cat([x, 2 * x], 2)",
    "self.k[0, torch.arange(2), torch.cat([position, position + 1])] = x[0, :, 0]",
    "self.k[:, :, 4:12:3] = x; self.k[0, -1] = self.k[0, 0] * 2",
    "result = self.k.clone(); self.k[:, :, position] = x",
    "self.k[:, :, position] = x; result = self.k",
    "old = self.k[:, :, position]; self.k[:, :, position] = x; result = old + self.k.sum(2, keepdim=True)",
    "self.k[:, :, position] = x; self.v.copy_(self.k)",
    "self.v.copy_(self.k); self.k[:, :, position] = x",
    "old = self.k.clone(); self.k.copy_(self.v); self.v.copy_(old + x)",
    "self.k.copy_(self.k.roll(1, 2) + x)",
    "self.k[self.k > 1] = 0.5",
    "row = self.k[0, 0]; self.k.add_(x); result = row * 2",
    "same = self.k.to(x.device); same.mul_(2); self.k.add_(x); result = same + 1",
    "copy = self.k.to(x.dtype, copy=True); copy.mul_(2); self.k.add_(x); result = copy + self.k",
    "self.k.add_(x); self.k[0, 1].zero_(); self.k.view(-1).add_(1)",
    "self.v.copy_(self.k); self.v.add_(x); self.k.sub_(self.v)",
]
ROW_WRITES = [
    "self.k.transpose(1, 2)[:, position] = x.transpose(1, 2); result = self.k.sum(2)",
    "self.k.permute(2, 0, 1, 3)[position] = x.permute(2, 0, 1, 3); self.k.view(2, -1, 16)[:, position + 1] = x[0] * 2",
    "self.k.view(-1, 16)[position + torch.arange(2) * self.room] = x.view(2, 16)",
    "self.k[None][0, :, :, position] = x",
    "self.k.unbind(1)[1].index_copy_(1, position, x[:, 0])",
    "self.k.chunk(2, 3)[1].index_copy_(2, position, x[..., :8])",
    "self.k.index_fill_(2, position - 9, 0.5)",
    "self.k.scatter_add_(2, position.expand(x.shape), x)",
]


def running(statement):
    def step(self, x, position):
        names = {"self": self, "x": x, "position": position, "torch": torch}
        exec(statement, names)
        return names.get("result", x + 1)

    return step


@pytest.mark.parametrize("as_method", slow_but([False, True], 1))
@pytest.mark.parametrize("statement", slow_but([*WRITES, *ROW_WRITES], 0, 7, 10, 19))
@torch.no_grad()
def test_writes_in_place_keep_pytorchs_order(statement, as_method):
    model, example = Cached(running(statement)), call(None, 1, 3)
    compiled = nn.compile_methods(model, {"forward": example})["forward"] if as_method else nn.compile(model, example)
    found, expected = [], []
    for position in 3, 3, 9:
        inputs = call(None, 1, position)
        found.append(compiled(*inputs)), expected.append(model(*inputs).clone())
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)
    assert compiled.buffers
    for name, buffer in compiled.buffers.items():
        torch.testing.assert_close(buffer, model.get_buffer(name))
    assert statement not in ROW_WRITES or largest_temporary_or_copy(compiled.program) < model.k.nbytes / 4


@pytest.mark.parametrize("step", slow_but([index_copy_and_mask, narrowed_by_item, narrowed_by_an_int], 2))
def test_a_growing_length_records_nothing_anew(step, monkeypatch):
    from pumice.runtime.execution import executable

    example = call(step, 1, 3)
    program = nn.build_methods(Cached(step), {"forward": example}, dynamic_shapes={"forward": shapes(step)})
    entry, recordings, record = pu.LoadedModule(program)["forward"], [], executable.record
    monkeypatch.setattr(executable, "record", lambda *given: recordings.append(given) or record(*given))
    for position in range(30):
        entry(*call(step, 1, position))
    assert len(recordings) == 1
    with pytest.raises(pu.ArgumentError, match=r"out of range|assum|assert"):
        entry(*call(step, 1, 40))
    assert sum(isinstance(each, Dispatch) for each in entry.program.steps) <= 6


@pytest.mark.slow
@torch.no_grad()
def test_a_window_whose_length_sets_the_grids_is_recorded_once(monkeypatch):
    from pumice.runtime.execution import executable

    def step(self, x, start):
        self.k[:, :, start : start + 1] = x
        window = self.k[:, :, torch.sym_max(start - 20, 0) : start + 1]
        return attend(x, window, window)

    model, recordings, record = Cached(step), [], executable.record
    compiled = nn.compile(model, call(narrowed_by_an_int, 1, 3), dynamic_shapes=(None, DYNAMIC))
    monkeypatch.setattr(executable, "record", lambda *given: recordings.append(given) or record(*given))
    for position in range(2, 38):
        inputs = call(narrowed_by_an_int, 1, position)
        torch.testing.assert_close(compiled(*inputs), model(*inputs), rtol=1e-4, atol=1e-4)
    assert len(recordings) == 1


@pytest.mark.parametrize(
    ("dtype", "queries"),
    [
        (torch.float32, 1),
        pytest.param(torch.float32, 20, marks=pytest.mark.slow),
        pytest.param(torch.bfloat16, 3, marks=pytest.mark.slow),
    ],
)
def test_the_forms_for_a_gpu(device, dtype, queries):
    """Few queries split their keys over workgroups, and many use FlashAttention. Each batch has its own length."""

    def model(q, k, v, row, lengths):
        k, v = (cache.index_copy(2, torch.tensor([0]), row) for cache in (k, v))
        shown = torch.arange(300) < lengths[:, None, None, None] + torch.arange(queries)[:, None]
        return attend(q, k, v, shown, enable_gqa=True)

    given = [
        torch.randn(2, heads, length, 24).to(dtype) for heads, length in [(4, queries), (2, 300), (2, 300), (2, 1)]
    ]
    target = replace(device.target, calibration=pu.Target.named("nvidia-hopper").model, compute_units=132)
    compiled = pu.Executable(nn.build(model, (*given, torch.tensor([5, 9])), target=target))
    for lengths in torch.tensor([[1, 77], [280, 33]]):
        found = to_torch(compiled(*map(to_numpy, given), lengths.numpy()))
        assert relative_error(found, model(*given, lengths)) < (1e-5 if dtype is torch.float32 else 1e-2)


@pytest.mark.parametrize("count", slow_but([1, 32], 0))
@pytest.mark.parametrize("precision", slow_but([None, "fp16"], 1))
@pytest.mark.parametrize("step", slow_but([index_copy_and_mask, stacked_layers], 1))
def test_no_kernel_for_a_gpu_passes_over_the_whole_cache(step, precision, count):
    model, calls = Cached(step, room=4096), {"forward": call(step, count, 3)}
    program = nn.build_methods(model, calls, target="nvidia-hopper", precision=precision)["forward"]
    assert largest_temporary_or_copy(program) <= max(count * 4096, 8192), "at most a mask"


def test_many_rows_at_any_positions_cost_those_rows(device):
    cache, rows, positions = torch.randn(4096, 64), torch.randn(200, 64), torch.randperm(4096)[:200]
    compiled = nn.compile(write_row, (cache, rows, positions))
    assert largest_temporary_or_copy(compiled.program) < rows.nbytes
    written = cache.clone()
    compiled(written, rows, positions)
    assert torch.equal(written, cache.index_copy(0, positions, rows))
