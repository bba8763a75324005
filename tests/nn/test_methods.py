"""Several methods of one model, which share its weights and its buffers."""

from typing import NamedTuple

import numpy as np
import pumice as pu
import pytest
from nn.support import nn, slow_but, torch
from torch.export.pt2_archive._package import package_pt2

WIDTH = 32


class Reading(NamedTuple):
    scores: torch.Tensor
    count: torch.Tensor


class Notebook(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(20, WIDTH)
        self.first, self.second = (torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))
        self.register_buffer("rows", torch.randn(6, WIDTH))
        self.register_buffer("count", torch.tensor([2]))
        self.register_buffer("summary", torch.full((WIDTH,), 7.0))

    def write(self, tokens):
        x = self.table(tokens)
        self.rows[self.count + torch.arange(tokens.shape[0])] = self.first(x) * self.second(x)
        self.count += tokens.shape[0]

    def summarise(self):
        self.summary = self.rows.mean(0)

    def read(self, x, scale):
        return Reading(self.first(x) @ self.rows.T * scale + self.summary[0], self.count)


X = torch.linspace(-1, 1, WIDTH)
EXAMPLES = {"write": (torch.tensor([1, 2]),), "summarise": (), "read": {"x": X, "scale": torch.tensor(2.0)}}
SHAPES = {"write": ({0: torch.export.Dim("tokens", max=6)},)}
CALLS = [
    ("read", (), EXAMPLES["read"]), ("write", (torch.tensor([4, 19, 0]),), {}), ("summarise", (), {}),
    ("write", (torch.tensor([5]),), {}), ("read", (), EXAMPLES["read"]),
]  # fmt: skip


@pytest.fixture(scope="module")
def notebook():
    torch.manual_seed(0)
    model = Notebook()
    return model.state_dict(), nn.compile_methods(model, EXAMPLES, dynamic_shapes=SHAPES)


def copy_of(weights):
    model = Notebook()
    model.load_state_dict(weights)
    return model


@torch.no_grad()
def test_methods_share_buffers_from_their_starting_values(notebook):
    weights, methods = notebook[0], notebook[1].instance()
    for _ in range(2):
        model, found, expected = copy_of(weights), [], []
        for name, args, kwargs in CALLS:
            found.append(methods[name](*args, **kwargs))
            expected.append(
                torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, getattr(model, name)(*args, **kwargs))
            )
        torch.testing.assert_close(found, expected)
        assert type(found[0]) is Reading
        torch.testing.assert_close(methods.buffers, dict(model.named_buffers()))
        methods.reset()


def test_state_can_be_written_and_each_instance_has_its_own(notebook):
    one, other = notebook[1].instance(), notebook[1].instance()
    one.state["count"] = np.int64([5])
    one["write"](torch.tensor([3]))
    assert (one.buffers["count"], other.buffers["count"]) == (6, 2)
    with pytest.raises(IndexError, match="out of range for an axis of size 6"):
        one["write"](torch.tensor([3]))
    with pytest.raises(IndexError, match="out of range for an axis of size 20"):
        other["write"](torch.tensor([20]))
    with pytest.raises(KeyError, match="It has write, summarise, read"):
        one["erase"]


def test_each_weight_is_stored_once(notebook):
    """`write` alone would merge its two layers, but `read` uses only one of them."""
    assert sorted(each.size for each in notebook[1].program.constants if each.size > 8) == [
        20 * WIDTH,
        WIDTH**2,
        WIDTH**2,
    ]


@torch.no_grad()
def test_a_built_module_has_the_methods_own_signatures(notebook, tmp_path):
    model = copy_of(notebook[0])
    program = nn.build_methods(model, EXAMPLES, dynamic_shapes=SHAPES, target=["nvidia-hopper", "portable"])
    assert [each.name for each in program["read"].inputs] == ["x", "scale"]
    assert [each.name for each in program["read"].outputs] == ["scores", "count_"]
    program.save(tmp_path / "notebook.pmx")
    loaded = pu.load(tmp_path / "notebook.pmx")
    assert set(loaded.state) == {"rows", "count", "summary"}
    for name, args, kwargs in CALLS:
        found, expected = loaded[name](*args, **kwargs), getattr(model, name)(*args, **kwargs)
    torch.testing.assert_close(list(map(torch.from_numpy, found)), list(expected))
    with pytest.raises(pu.ArgumentError, match=r"axis 0 of 'tokens' is 7"):
        loaded["write"](np.zeros(7, np.int64))
    with pytest.raises(pu.CheckError, match="out of range"):
        loaded["write"](np.int64([1]))


class Call(torch.nn.Module):
    def __init__(self, model, method):
        super().__init__()
        self.model, self.method = model, method

    def forward(self, *args):
        return tuple(getattr(self.model, self.method)(*args) or args)


@pytest.mark.parametrize("is_saved", slow_but([False, True], 1))
@torch.no_grad()
def test_programs_that_are_exported_already(is_saved, tmp_path):
    model, tokens, reading = Notebook(), torch.tensor([1, 2]), (X, torch.tensor(2.0))
    programs = {
        name: torch.export.export(Call(model, name), args) for name, args in [("write", (tokens,)), ("read", reading)]
    }
    if is_saved:
        package_pt2(tmp_path / "both.pt2", exported_programs=programs)
        with pytest.raises(pu.ArgumentError, match=r"has the methods .*compile_methods"):
            nn.compile(tmp_path / "both.pt2")
    methods = nn.compile_methods(tmp_path / "both.pt2" if is_saved else programs)
    methods["write"](tokens), model.write(tokens)
    torch.testing.assert_close(methods["read"](*reading), tuple(model.read(*reading)))


class Pair(torch.nn.Module):
    def __init__(self, put, get):
        super().__init__()
        self.statement, self.expression = put, get
        self.register_buffer("kept", torch.ones(2, 2))
        self.alias, self.row, self.plain = self.kept, self.kept[0], torch.ones(2, 2)

    def put(self, x):
        exec(self.statement, {"self": self, "x": x, "torch": torch})
        return x + 1

    def get(self, x):
        return eval(self.expression, {"self": self, "x": x, "torch": torch})


PAIR = {"put": (torch.ones(2, 2),), "get": (torch.ones(2, 2),)}


@pytest.mark.filterwarnings("ignore::pumice.apps.nn.FallbackWarning")
@pytest.mark.parametrize(
    "put, get",
    [
        ("self.kept.add_(x)", "self.alias * x"),
        ("self.alias.add_(x)", "self.kept * x"),
        ("self.kept.add_(x); self.plain = x * 2", "self.kept * x"),
        ("self.kept.copy_(torch.linalg.pinv(x))", "torch.linalg.pinv(self.kept)"),
        ("self.kept[0] = torch.linalg.pinv(x + 1)[1] * 2", "torch.linalg.pinv(self.kept * 2) + self.kept"),
    ],
)
def test_ways_to_reach_shared_state(put, get):
    model, x = Pair(put, get), torch.randn(2, 2)
    methods = nn.compile_methods(model, PAIR)
    methods["put"](x), model.put(x)
    torch.testing.assert_close(methods["get"](x), model.get(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "put, get, message",
    [
        ("self.plain = x * 2", "self.plain + x", "put changes self.plain, and get depends on that"),
        ("self.kept.add_(x)", "self.row + x", "a view of the state"),
    ],
)
def test_state_that_would_be_lost_is_refused(put, get, message):
    with pytest.raises(pu.UnsupportedError, match=message):
        nn.build_methods(Pair(put, get), PAIR)


def test_a_check_fails_a_method_that_returns_nothing():
    class Checked(Pair):
        def put(self, x):
            torch._assert_async(x.sum() > 0, "It must be positive")
            self.kept.add_(x)

    module = pu.LoadedModule(nn.build_methods(Checked("", "self.kept + x"), PAIR))
    module["put"](np.ones((2, 2), np.float32))
    with pytest.raises(pu.CheckError, match="must be positive"):
        module["put"](-np.ones((2, 2), np.float32))


@pytest.mark.parametrize(
    "arguments, options, message",
    [
        ((Notebook(), {"erase": ()}), {}, "no method 'erase'. It has write, summarise, read"),
        ((Notebook(), (X,)), {}, "a call of each method"),
        ((Notebook(), EXAMPLES), {"dynamic_shapes": {"tokens": {}}}, "a dict by method"),
        ((torch.relu, {"forward": (X,)}), {}, "has no methods"),
        ((Pair("", "None"), PAIR), {}, "get returns no tensor and changes none"),
    ],
)
def test_misuse(arguments, options, message):
    with pytest.raises(pu.ArgumentError, match=message):
        nn.build_methods(*arguments, **options)


@pytest.mark.slow
def test_results_keep_their_names_in_any_container(tmp_path):
    outputs = pytest.importorskip("transformers.modeling_outputs")

    class Nested(torch.nn.Module):
        def forward(self, x):
            return outputs.CausalLMOutput(logits=x + 1, hidden_states=(x * 2, x * 3))

        def others(self, x):
            return {"pair": Reading(x + 1, x * 2), "x": x * 3, "nothing": None}

    module = nn.build_methods(Nested(), {"forward": (X,), "others": (X,)})
    torch.export.save(torch.export.export(Nested(), (X,)), tmp_path / "nested.pt2")
    for entry in module["forward"], nn.build_methods(tmp_path / "nested.pt2")["model"]:
        assert [each.name for each in entry.outputs] == ["logits", "hidden_states_0", "hidden_states_1"]
    assert [each.name for each in module["others"].outputs] == ["pair_scores", "pair_count", "output_2"]
