"""What the importer makes of a graph. The interpreter runs the results."""

import dataclasses
import warnings
from collections import Counter, UserDict

import numpy as np
import pumice as pu
import pytest
from nn.support import assert_like_pytorch, nn, relative_error, torch

F = torch.nn.functional
Dim = torch.export.Dim


def operators(model, *inputs):
    from pumice.apps.nn.importer.pytorch.exporting import exported_program
    from pumice.apps.nn.importer.pytorch.load import pure_graph
    from pumice.apps.nn.importer.rewrites import rewrite

    graph = pure_graph(exported_program(model, inputs))
    rewrite(graph)
    return Counter(operation.label.split(".")[1] for operation in graph.operations)


def constants(model, *inputs):
    return [source.data for source in nn.pipeline(model, inputs).sources if hasattr(source, "data")]


class Layers(torch.nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            self.register_buffer(name, layer) if isinstance(layer, torch.Tensor) else self.add_module(name, layer)
        self.eval()

    def forward(self, *inputs):
        return self.function(self, *inputs)


def trained_norm(norm):
    with torch.no_grad():
        for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
            tensor.uniform_(0.5, 2)
    return norm


def test_batch_norm_is_folded_only_into_a_layer_of_its_own():
    def model(m, x):
        shared = m.other(x)
        return m.norm(m.conv(x)), m.norm(shared), shared, m.flat(m.linear(x[0, 0])), m.flat(m.linear(x[0, :, :3]))

    norms = {"norm": trained_norm(torch.nn.BatchNorm2d(4)), "flat": trained_norm(torch.nn.BatchNorm1d(3))}
    convs = {"conv": torch.nn.Conv2d(2, 4, 3, bias=False, groups=2), "other": torch.nn.Conv2d(2, 4, 1)}
    layers, x = Layers(model, linear=torch.nn.Linear(5, 3), **convs, **norms), torch.randn(2, 2, 5, 5)
    assert_like_pytorch(layers, x)
    assert operators(layers, x)["batch_norm"] == 2


@pytest.mark.parametrize(("channels", "stride", "left"), [(16, 1, 1), (16, (2, 3), 1), (12, 1, 2)])
def test_a_shortcuts_convolution_joins_the_blocks_last(channels, stride, left):
    last, shortcut = torch.nn.Conv2d(channels, 6, 1, bias=False), torch.nn.Conv2d(8, 6, 1, stride)
    layers = Layers(lambda m, a, b: (m.last(a) + m.shortcut(b)).relu(), last=last, shortcut=shortcut)
    b = torch.randn(2, 8, 5, 7)
    a = torch.randn(2, channels, *shortcut(b).shape[2:])
    assert_like_pytorch(layers, a, b)
    found = operators(layers, a, b)
    assert found["conv2d"] + found["convolution"] == left


@pytest.mark.parametrize("has_bias", [True, False])
def test_attention_is_recognised_with_a_mask_for_each_window(has_bias):
    def model(q, k, v, bias, mask):
        scores = q @ k.mT + bias if has_bias else q @ k.mT
        scores = (scores.view(-1, 3, 2, 9, 9) + mask[None, :, None]).view(-1, 2, 9, 9)
        return scores.softmax(-1) @ v

    inputs = *torch.randn(3, 6, 2, 9, 4), torch.randn(1, 2, 9, 9), torch.randn(3, 9, 9).sign() * 50 - 50
    layers = Layers(lambda m, *given: model(*given))
    assert_like_pytorch(layers, *inputs, atol=1e-4, rtol=1e-4)
    assert operators(layers, *inputs)["attention"] == 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_16_bit_norm_and_silu_are_right_to_the_last_place(dtype):
    norm = trained_norm(torch.nn.BatchNorm1d(3)).to(dtype).eval()
    x = torch.cat([torch.linspace(-40, 40, 600), torch.tensor([6e4, -6e4, 0, torch.inf, torch.nan, 1e-3])]).to(dtype)
    tolerances = {"rtol": torch.finfo(dtype).eps, "atol": 1e-6}
    assert_like_pytorch(torch.nn.SiLU(), x, run=nn.compile, **tolerances)
    assert_like_pytorch(norm, x.view(-1, 3), **tolerances)


def test_sibling_linears_are_merged():
    parts = {"q": torch.nn.Linear(4, 3), "k": torch.nn.Linear(4, 5, bias=False), "v": torch.nn.Linear(4, 2)}
    layers, x = Layers(lambda m, x: (m.q(x), m.k(x.contiguous()).relu(), m.v(x)), **parts), torch.randn(2, 6, 4)
    assert_like_pytorch(layers, x)
    assert operators(layers, x)["linear"] == 1


def test_a_flattened_product_keeps_its_leading_axes():
    def model(m, x):
        return torch.addmm(m.bias, x.view(-1, 4), m.weight).view(2, 6, 3) + 1

    layers, x = Layers(model, weight=torch.randn(4, 3), bias=torch.randn(3)), torch.randn(2, 6, 4)
    assert_like_pytorch(layers, x)
    assert operators(layers, x) == {"linear": 1, "add": 1}


ATTENTION = {
    "plain": lambda q, k, v, m: (q @ k.mT / 3).softmax(-1) @ v,
    "added": lambda q, k, v, m: F.dropout((m + q @ k.mT * 0.5).softmax(2, dtype=torch.float32), training=False) @ v,
    "baddbmm": lambda q, k, v, m: torch.bmm(torch.baddbmm(m, q, k.mT, alpha=0.2).softmax(-1), v),
    "filled": lambda q, k, v, m: (q @ k.mT).masked_fill(m < 0, -torch.inf).softmax(-1) @ v,
    "causal": lambda q, k, v, m: (q @ k.mT).masked_fill(torch.ones(5, 5).triu(1) > 0, -torch.inf).softmax(-1) @ v,
}


@pytest.mark.parametrize("form", ATTENTION)
def test_spelled_out_attention_is_recognized_and_keeps_its_nans(form):
    mask = torch.randn(5, 5).index_fill(0, torch.tensor([2]), -torch.inf)
    inputs = *torch.randn(3, 2, 5, 4), mask
    assert_like_pytorch(ATTENTION[form], *inputs)
    assert operators(ATTENTION[form], *inputs)["attention"] == 1


def test_constants_are_folded_shared_and_kept_small():
    def model(m, tokens):
        table = torch.zeros(7, 6)
        table[1:3] = torch.arange(6.0).sin()
        return m.head(m.embed(tokens) * torch.full((7, 6), 2.0) + table + torch.arange(6).expand(7, 6))

    layers = Layers(model, embed=torch.nn.Embedding(50, 6), head=torch.nn.Linear(6, 50, bias=False))
    layers.head.weight = layers.embed.weight
    tokens = torch.randint(50, (7,))
    assert_like_pytorch(layers, tokens, rtol=1e-4, atol=1e-4)
    stored = constants(layers, tokens)
    assert sorted(data.shape for data in stored) == [(1, 6), (7, 6), (50, 6)]
    assert not any(np.shares_memory(data, layers.embed.weight.detach().numpy()) for data in stored)


def writes_through_views(x):
    y = x * 2
    row = y[0]
    y.add_(1)
    y[:, 1].zero_()
    return row, y


def reads_a_constant_before_it_changes(x):
    table = torch.ones(3, 3)
    before = x + table
    table[0] = 5
    return before, x + table


def writes_through_a_hidden_alias(x):
    y = x + 1
    F.dropout(y, training=False).type_as(x).mul_(3)
    return y


def keeps_the_type_in_place(x):
    y = x.half()
    y += x
    return y


@pytest.mark.parametrize(
    "model",
    [writes_through_views, reads_a_constant_before_it_changes, writes_through_a_hidden_alias, keeps_the_type_in_place],
)
def test_mutation_is_seen_where_pytorch_sees_it(model):
    assert_like_pytorch(model, torch.randn(3, 3))


def test_ordinary_in_place_layers_need_no_second_trace(monkeypatch):
    def model(m, x):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            y = F.dropout(F.relu(m.conv(x), inplace=True), 0.5, False, inplace=True)
        y += x
        return F.hardshrink(y)

    monkeypatch.setattr(torch.export.ExportedProgram, "run_decompositions", None)
    assert_like_pytorch(Layers(model, conv=torch.nn.Conv1d(2, 2, 1)), torch.randn(2, 5))


def test_nested_and_keyword_arguments():
    def model(pair, *, scale, extra):
        return {"sum": pair[0] + pair[1] * scale, "rest": [extra, None, 7]}

    a, b, c = torch.randn(3, 4)
    compiled = nn.interpret(model, {"pair": (a, b), "scale": 3, "extra": c})
    torch.testing.assert_close(compiled(extra=a, scale=3, pair=(b, c)), model((b, c), scale=3, extra=a))
    with pytest.raises(pu.ArgumentError, match="exported for 3"):
        compiled(pair=(a, b), scale=4, extra=c)
    with pytest.raises(pu.ArgumentError, match="arrangement"):
        compiled(a, b)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ((torch.ones(4, 3, dtype=torch.int32), torch.ones(8)), r"is int32\[4, 3\], but .* float32\[x.shape\[0\], 3\]"),
        ((torch.ones(4, 2), torch.ones(8)), "dynamic_shapes"),
        ((torch.ones(4, 3), torch.ones(7)), r"Axis 0 of 'y' is 7, but must be 2\*x.shape\[0\]"),
        ((torch.ones(11, 3), torch.ones(22)), "to 10"),
        ((torch.ones(4, 3), [1.0]), "is a list"),
    ],
)
def test_arguments_that_do_not_fit_are_refused(given, message):
    rows = Dim("rows", max=10)
    shapes = {0: rows}, {0: 2 * rows}
    compiled = nn.interpret(lambda x, y: x + y[::2, None], (torch.ones(4, 3), torch.ones(8)), dynamic_shapes=shapes)
    with pytest.raises(pu.ArgumentError, match=message):
        compiled(*given)


class Branching(torch.nn.Module):
    def forward(self, input, extra):
        return input * 2 if input.shape[0] % 3 == 1 and extra["k"].shape[0] < input.shape[0] else input


def test_a_branch_on_a_size_is_not_taken_for_other_sizes(tmp_path):
    shapes = {0: Dim.AUTO}, {"k": {0: Dim.AUTO}}
    exported = torch.export.export(Branching(), (torch.ones(4), {"k": torch.ones(2)}), dynamic_shapes=shapes)
    torch.export.save(exported, tmp_path / "model.pt2")
    for compiled in nn.interpret(exported), nn.interpret(tmp_path / "model.pt2"):
        torch.testing.assert_close(compiled(torch.ones(7), {"k": torch.ones(5)}), torch.full((7,), 2.0))
        for first, second in (6, 2), (4, 5):
            with pytest.raises(pu.ArgumentError, match="traced assuming"):
                compiled(torch.ones(first), {"k": torch.ones(second)})


def test_one_example_may_stand_for_two_arguments():
    x = torch.ones(4)
    torch.testing.assert_close(nn.interpret(lambda a, b: a - 2 * b, (x, x))(x, x * 3), x * -5)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.nn.LSTM(3, 4),
        lambda: torch.nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True),
        lambda: torch.nn.GRU(3, 4, 2, bidirectional=True),
        lambda: torch.nn.GRU(3, 4, bias=False, batch_first=True),
        lambda: torch.nn.RNN(3, 4, 2, bias=False, bidirectional=True),
        lambda: torch.nn.RNN(3, 4, nonlinearity="relu"),
    ],
)
def test_recurrent_layers_are_folds(make):
    layer, x = make(), torch.randn(5, 2, 3)
    with torch.no_grad():
        start = layer(x)[1]
    assert_like_pytorch(layer, x)
    assert_like_pytorch(layer, x, start, run=nn.compile)
    short, long = (len(nn.pipeline(layer, (torch.randn(n, n, 3),)).sources) for n in (2, 9))
    assert short == long


def test_an_lstm_with_projections_is_spelled_out():
    assert_like_pytorch(torch.nn.LSTM(3, 4, proj_size=2), torch.randn(2, 2, 3))


def test_lstm_states_that_pytorch_traces_with_an_extra_axis(monkeypatch):
    one_layer = torch._decomp.decompositions.one_layer_lstm

    def as_in_2_11(*args, **kwargs):
        outputs, states = one_layer(*args, **kwargs)
        return outputs, tuple(each.reshape(1, *each.shape[-2:]).squeeze(1) for each in states)

    monkeypatch.setattr(torch._decomp.decompositions, "one_layer_lstm", as_in_2_11)
    lstm, x = torch.nn.LSTM(3, 4, 2, bidirectional=True), torch.randn(3, 2, 3)
    assert_like_pytorch(lstm, x)
    assert_like_pytorch(Layers(lambda m, x: m.lstm(x)[1][0][-1].sum(1), lstm=lstm), x)
    with pytest.raises(pu.UnsupportedError, match="wrong shape for its final state"):
        nn.interpret(torch.export.export(lstm, (x,)))
    stateless = Layers(lambda m, x: m.lstm(x)[0], lstm=lstm)
    torch.testing.assert_close(nn.interpret(torch.export.export(stateless, (x,)), fallback=False)(x), stateless(x))


def test_dynamic_sizes_in_every_family():
    def model(m, x):
        y = F.max_pool2d(m.conv(x), 2)
        flat = F.interpolate(y, size=x.shape[2:]).flatten(2).mT[:, 1:]
        positions = torch.arange(flat.shape[1])[:, None] / flat.shape[1]
        joined = torch.cat([flat + positions, flat.mean(1, keepdim=True)], 1).cumsum(1)
        resized = F.interpolate(y, scale_factor=2, mode="bilinear"), F.adaptive_avg_pool2d(x, 3)
        return F.scaled_dot_product_attention(joined, flat, flat, is_causal=True).reshape(-1, 2), x[:, :, -1], *resized

    layers = Layers(model, conv=torch.nn.Conv2d(2, 4, 3, 2, 1))
    shapes = {"inputs": ({0: Dim.AUTO, 2: Dim.AUTO, 3: Dim.AUTO},)}
    compiled = nn.interpret(layers, (torch.randn(3, 2, 9, 12),), dynamic_shapes=shapes, fallback=False)
    for shape in (1, 2, 13, 8), (2, 2, 10, 21):
        x = torch.randn(shape)
        torch.testing.assert_close(compiled(x), layers(x), rtol=1e-3, atol=1e-4)


def test_fp16_precision_rounds_only_the_operands_of_products():
    layers = Layers(lambda m, x: m.big(m.small(x) * 1e-3), small=torch.nn.Linear(16, 16), big=torch.nn.Linear(16, 4))
    layers.big.weight.data *= 1e7
    x = torch.randn(5, 16)
    assert 1e-5 < relative_error(nn.interpret(layers, (x,), precision="fp16")(x), layers(x).detach()) < 2e-3
    stored = {s.data.shape: s.dtype for s in nn.pipeline(layers, (x,), precision="fp16").sources if hasattr(s, "data")}
    assert stored == {(16, 16): pu.f16, (16,): pu.f32, (4, 16): pu.f32, (4,): pu.f32}


@torch.library.custom_op("pumice_tests::shifted", mutates_args=())
def shifted(x: torch.Tensor, by: float = 1.0, twice: bool = False) -> torch.Tensor:
    return x + by * (1 + twice)


@torch.library.custom_op("pumice_tests::undefined", mutates_args=())
def undefined(x: torch.Tensor) -> torch.Tensor:
    return x.flip(0)


shifted.register_fake(lambda x, by=1.0, twice=False: torch.empty_like(x))
undefined.register_fake(torch.empty_like)


def test_a_users_operator_is_refused_an_argument_that_it_lacks():
    nn.operator("pumice_tests::shifted")(lambda x, by: nn.pointwise(lambda value: value + by, x))
    x = torch.randn(4)
    assert_like_pytorch(lambda x: shifted(x, 2.5), x)
    with pytest.raises(pu.UnsupportedError, match="takes no argument 'twice'"):
        nn.interpret(lambda x: shifted(x, twice=True), (x,), fallback=False)
    nn.operator(torch.ops.pumice_tests.shifted)(lambda x, by: nn.define([3], lambda i: x[i]))
    with pytest.raises(pu.UnsupportedError, match=r"where PyTorch gives float32\[4\]"):
        nn.interpret(shifted, (x,), fallback=False)


class Uncovered(torch.nn.Module):
    def forward(self, x):
        y = undefined(x.relu()) + undefined(x * 2)
        found = (y > 1).long().unique(dim=0)
        return y, found * 2, torch.fft.rfft(y).asinh().abs() + (y > 1).sum().item()


def test_fallbacks_give_one_warning_and_the_right_result():
    x = torch.randn(4, 6)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        compiled = nn.interpret(Uncovered(), (x,))
    (warning,) = [each for each in caught if each.category is nn.FallbackWarning]
    assert warning.filename == __file__
    assert {"pumice_tests.undefined.default", "aten.unique_dim.default"} < set(compiled.fallbacks)
    assert all(name in str(warning.message) for name in compiled.fallbacks)
    for each in x, x * 3:
        torch.testing.assert_close(compiled(each), Uncovered()(each))


def test_without_fallback_one_error_lists_everything():
    with pytest.raises(pu.UnsupportedError) as caught:
        nn.interpret(Uncovered(), (torch.randn(4, 6),), fallback=False)
    message, line = str(caught.value), Uncovered.forward.__code__.co_firstlineno
    assert message.count(f"test_importer.py:{line + 1}: pumice_tests.undefined.default(float32[4, 6])") == 2
    assert f"test_importer.py:{line + 2}: aten.unique_dim.default(int64[4, 6])" in message
    assert "complex64[4, 4]" in message


def test_randomness_is_neither_folded_nor_merged():
    compiled = nn.interpret(lambda x: x + torch.rand(8) - torch.rand(8), (torch.zeros(8),), fallback=False)
    assert compiled(torch.zeros(8)).any()
    assert not torch.equal(compiled(torch.zeros(8)), compiled(torch.zeros(8)))


def test_an_unused_draw_stays_only_if_a_later_one_would_change():
    def layer_drop(x):
        torch.poisson(torch.ones([]))
        return x + 1

    assert_like_pytorch(layer_drop, torch.zeros(8))
    with pytest.warns(nn.FallbackWarning):
        compiled = nn.interpret(lambda x: layer_drop(x) + torch.poisson(x + 99), (torch.zeros(8),))
    torch.manual_seed(0)
    found = compiled(torch.zeros(8))
    torch.manual_seed(0)
    assert torch.equal(found, layer_drop(torch.zeros(8)) + torch.poisson(torch.full((8,), 99.0)))


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((torch.nn.ReLU(),), {}, pu.ArgumentError, "needs example_inputs"),
        ((3, ()), {}, pu.ArgumentError, "is no model"),
        ((torch.nn.ReLU(), torch.ones(1)), {"precision": "half"}, pu.ArgumentError, '"fp16"'),
        ((lambda x: x if x.sum() > 0 else -x, torch.ones(1)), {}, pu.UnsupportedError, "can't trace"),
        (("absent.pt2",), {}, pu.FormatError, "can't be read"),
        ((__file__,), {}, pu.FormatError, "torch.export.save"),
    ],
)
def test_bad_requests(arguments, options, error, message):
    with pytest.raises(error, match=message):
        nn.interpret(*arguments, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
def test_an_operator_in_place_keeps_its_type(dtype):
    def in_place(x):
        return (x * 2).gt_(0) - x, (x * 3).logical_not_(), (x * 4).cumsum_(0)

    assert_like_pytorch(in_place, torch.arange(-2, 3, dtype=dtype))


def test_another_librarys_operator_is_folded_whatever_its_name():
    @torch.library.custom_op("tests::empty_like", mutates_args=())
    def namesake(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    namesake.register_fake(lambda x: torch.empty_like(x))
    assert_like_pytorch(lambda x: x + namesake(torch.ones(3)), torch.randn(3))


def test_a_failure_among_constants_names_its_operator():
    with pytest.raises(pu.UnsupportedError, match=r"aten.index.* out of bounds"):
        nn.interpret(lambda x: x + torch.ones(3)[torch.tensor([5])], (torch.ones(1),))


def test_any_mapping_gives_keywords():
    """A tokenizer's result is no dict."""
    inputs = UserDict(input=torch.tensor([-1.0, 2.0]))
    assert nn.interpret(torch.nn.ReLU(), inputs)(**inputs).tolist() == [0, 2]


@pytest.mark.parametrize(("target", "message"), [("nvidia", "no target named 'nvidia'"), (3, "target= takes")])
def test_an_unknown_target_is_refused(target, message):
    with pytest.raises(pu.ArgumentError, match=message):
        nn.build(torch.relu, (torch.ones(1),), target=target)


def test_decomposing_works_with_global_flags_frozen(monkeypatch):
    monkeypatch.setattr(torch.backends.m, "__allow_nonbracketed_mutation_flag", False)
    assert torch.backends.flags_frozen()
    assert_like_pytorch(torch.nn.LSTM(3, 4, proj_size=2), torch.randn(2, 2, 3))
    assert_like_pytorch(lambda x: x.logsumexp(0), torch.randn(2, 3))
    assert torch.backends.mkldnn.enabled


def test_a_refusal_says_why_a_decomposition_failed(monkeypatch):
    def broken(x):
        raise ValueError("no rule on Sundays")

    monkeypatch.setitem(torch._decomp.decomposition_table, torch.ops.pumice_tests.undefined.default, broken)
    with pytest.raises(pu.UnsupportedError, match="decomposition of it failed with ValueError: no rule on Sundays"):
        nn.interpret(undefined, (torch.ones(2),), fallback=False)


def test_a_saved_model_loads_without_the_class_of_its_result(tmp_path):
    @dataclasses.dataclass
    class Result:
        doubled: torch.Tensor
        total: torch.Tensor

    torch.export.register_dataclass(Result, serialized_type_name="absent.Result")
    x = torch.ones(2)
    torch.export.save(torch.export.export(Layers(lambda m, x: Result(x * 2, x.sum())), (x,)), tmp_path / "model.pt2")
    torch.utils._pytree._deregister_pytree_node(Result)
    result = nn.interpret(tmp_path / "model.pt2")(x)
    assert (result.doubled.tolist(), result["total"]) == ([2, 2], 2)
    assert len(nn.build(tmp_path / "model.pt2").outputs) == 2


def test_a_decomposition_is_given_lists_as_lists():
    assert_like_pytorch(lambda x: F.fold(x, (4, 6), 2, padding=1, stride=2), torch.randn(12, 12))


def test_an_embedding_shortens_the_rows_that_it_looks_up():
    model, rows = torch.nn.Embedding(10, 4, max_norm=1.5), torch.tensor([[3, 7, 3], [0, 9, 1]])
    compiled = assert_like_pytorch(model, rows)
    torch.testing.assert_close(compiled.buffers["weight"], model.weight.detach())


def test_a_model_in_training_is_told_to_call_eval():
    with pytest.raises(pu.UnsupportedError, match=r"call \.eval\(\)"):
        nn.interpret(torch.nn.Dropout(), (torch.ones(2),), fallback=False)
