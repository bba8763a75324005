"""Sessions, files, errors, builds and the command line."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pumice as pu
import pytest
from click.testing import CliRunner
from onnx_models.support import assert_like_onnxruntime, floats, model, reference
from pumice.apps import nn
from pumice.apps import onnx as ort
from pumice.apps.cli import main

pytestmark = pytest.mark.usefixtures("device")

WEIGHT = floats(4, 3)
LAYER = model(
    "(float[batch, 4] x) => (float[batch, 3] y, float[batch, 3] z) { y = MatMul(x, w) z = Relu(y) }", w=WEIGHT
)
SET_PLACES = model("(float[n] x) => (int64[1, m] y) { y = NonZero(x) }")


def test_code_for_onnx_runtime_runs(device):
    onnx.helper.set_model_props(LAYER, {"labels": "a b c"})
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.graph_optimization_level = 1, ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    session = ort.InferenceSession(LAYER.SerializeToString(), sess_options=options, providers=["CPUExecutionProvider"])
    theirs, x = reference(LAYER), floats(2, 4)
    for mine, other in zip(session.get_inputs() + session.get_outputs(), theirs.get_inputs() + theirs.get_outputs()):
        assert (mine.name, mine.type, mine.shape) == (other.name, other.type, other.shape)
    assert session.get_modelmeta().custom_metadata_map == {"labels": "a b c"}
    z, y = session.run(["z", "y"], {"x": x.tolist()})
    np.testing.assert_allclose([y, z], theirs.run(None, {"x": x}), atol=1e-5)
    on_device, _ = session.run(["z", "y"], {"x": device.array(x)})
    np.testing.assert_array_equal(on_device.numpy(), z)


def test_one_program_serves_all_sizes():
    flattened = model("""(float[b, n, 6] x) => (float[?, ?, ?] y, float[] count) {
        shape = Shape(x)  zero = Constant<value_ints=[0]>()  one = Constant<value_ints=[1]>()
        b = Gather(shape, zero)  n = Gather(shape, one)  rest = Constant<value_ints=[-1]>()
        both = Mul(b, n)  two = Constant<value_ints=[2]>()  new = Concat<axis=0>(both, rest, two)
        y = Reshape(x, new)  size = Size(x)  count = Cast<to=1>(size)
    }""")
    session = assert_like_onnxruntime(flattened, {"x": floats(1, 1, 6)}, {"x": floats(3, 5, 6)})
    assert len(session.parts) == 1 and session.parts[0].program.sizes


def test_sizes_that_break_an_assumption_get_another_program():
    added = model("(float[a, b] x, float[a, c] y) => (float[?, ?] z) { z = Add(x, y) }")
    shapes = [((2, 3), (2, 3)), ((2, 3), (2, 1)), ((1, 1), (5, 4)), ((4, 6), (4, 6)), ((0, 2), (0, 2))]
    session = assert_like_onnxruntime(added, *[{"x": floats(*a), "y": floats(*b)} for a, b in shapes], readings=4)
    with pytest.raises(pu.ArgumentError, match=r"Node 'z' \(Add\): the shapes \[2, 3\] and \[2, 2\] don't broadcast"):
        session.run(None, {"x": floats(2, 3), "y": floats(2, 2)})


def test_a_shape_that_is_fed_may_change_its_length():
    filled = model("(int64[rank] shape) => (y) { y = ConstantOfShape(shape) }")
    assert_like_onnxruntime(filled, *[{"shape": np.int64(each)} for each in ([2, 3], [4, 1], [2, 3, 4])], readings=2)


def test_a_size_that_depends_on_data_is_read_back():
    ranged = model("""(float[n] x) => (float[?] y) {
        scaled = Abs(x)  total = ReduceSum<keepdims=0>(scaled)  count = Cast<to=7>(total)
        zero = Constant<value_int=0>()  one = Constant<value_int=1>()
        steps = Range(zero, count, one)  real = Cast<to=1>(steps)  y = Mul(real, total)
    }""")
    feeds = [{"x": np.float32(each)} for each in ([1.5, -2], [4, 5, 6.25], [0.25])]
    assert len(assert_like_onnxruntime(ranged, *feeds, readings=2).parts) == 2


@pytest.mark.parametrize(
    ("names", "feeds", "message"),
    [
        (None, {}, "The feeds lack 'x'"),
        (None, {"x": floats(1, 4), "w2": floats(1)}, "has no input 'w2'"),
        (None, {"x": np.zeros((1, 4))}, "holds float64, but the model takes float32"),
        (None, {"x": floats(1, 5)}, r"has the shape \[1, 5\]. Give it the shape \['batch', 4\]"),
        (None, {"x": [[1], [2, 3]]}, "is no array"),
        (None, [floats(1, 4)], "Give a dict"),
        (["w"], {"x": floats(1, 4)}, "has no output 'w'"),
        ("y", {"x": floats(1, 4)}, "Give a list"),
    ],
)
def test_wrong_feeds(names, feeds, message):
    with pytest.raises(pu.ArgumentError, match=message):
        ort.InferenceSession(LAYER).run(names, feeds)


def test_an_index_out_of_range_is_an_error():
    twice = model("(int64[n] i, int64[m] j) => (y) { rows = Gather(w, i) y = Gather<axis=1>(rows, j) }", w=WEIGHT)
    session = ort.InferenceSession(twice)
    np.testing.assert_array_equal(session.run(None, {"i": [-4, 3], "j": [-1]})[0], WEIGHT[[0, 3], 2:])
    for node, feeds in ("rows", {"i": [4], "j": [3]}), ("y", {"i": [3], "j": [3]}):
        with pytest.raises(pu.ArgumentError, match=rf"Node '{node}' \(Gather\): An index is out of range"):
            session.run(None, feeds)


def test_one_error_lists_all_that_is_missing():
    lacking = model("""(float[2, 2] x, string[1] s) => (float[2, 2] d, string[1] t) {
        a = custom.Mystery(x)  b = Relu<slope=2.0>(a)  c = Resize<mode="sinc">(b)  d = custom.Mystery(c)
        t = StringNormalizer(s)
    }""")
    with pytest.raises(pu.UnsupportedError) as refusal:
        ort.InferenceSession(lacking)
    assert str(refusal.value).splitlines()[1:-1] == [
        "  the operator custom::Mystery: node 'a', node 'd'",
        "  the attribute slope of Relu: node 'b'",
        "  mode='sinc' in Resize: node 'c'",
        "  the operator StringNormalizer in opset 19: node 't'",
        "  the element type string: input 's', output 't'",
    ]


def test_an_unknown_opset_is_refused():
    future = model("(float[1] x) => (float[1] y) { y = Relu(x) }", 99)
    assert ort.backend.is_compatible(LAYER) and not ort.backend.is_compatible(future)
    with pytest.raises(pu.UnsupportedError, match="opset 99"):
        ort.InferenceSession(future)


def test_the_backend_runs_a_node():
    x = floats(2, 3)
    results = ort.backend.run_node(onnx.helper.make_node("Clip", ["x", "", "most"], ["y"]), [x, np.float32(0.25)])
    np.testing.assert_array_equal(results["y"], x.clip(max=0.25))


def test_users_define_operators():
    @nn.operator("custom::Ramp")
    def ramp(x, shift=None, slope=1.0):
        return nn.pointwise(lambda value: value * slope, x), nn.pointwise(pu.maximum, x, shift or 0)

    ramped = model("(float[n] x) => (float[n] y, float[n] z) { y, z = custom.Ramp<slope=2.5>(x) }")
    x = floats(5)
    np.testing.assert_array_equal(ort.InferenceSession(ramped).run(None, {"x": x}), [x * 2.5, x.clip(0)])
    with pytest.raises(pu.UnsupportedError, match="the attribute bend of custom::Ramp"):
        ort.InferenceSession(model("(float[n] x) => (float[n] y) { y = custom.Ramp<bend=1>(x) }"))


def test_functions_take_attributes_and_defaults():
    called = model("""(float[n] x) => (float[n] y) { a = custom.Leak<slope=0.5>(x)  y = custom.Leak(a) }
        <domain: "custom", opset_import: ["": 19]>
        Leak<slope: float = 0.25>(v) => (w) { w = LeakyRelu<alpha: float = @slope>(v) }""")
    x = floats(7)
    np.testing.assert_array_equal(ort.InferenceSession(called).run(None, {"x": x})[0], np.maximum(x, x / 8))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "has no outputs"),
        (b"not a model at all", "is damaged"),
        (LAYER.SerializeToString()[:-30], "is damaged"),
        (LAYER.SerializeToString().replace(b"Relu", b"Re\xffu"), "isn't UTF-8"),
        (model("(float[1] x) => (float[1] y) { y = Add(x, lost) }"), "reads 'lost', which nothing gives"),
        (model("(float[1] x) => (float[1] y) { a = Relu(y) y = Relu(a) }"), "depends on itself"),
        (model("(float[1] x) => (float[1] y) { y = Add(x) }"), "has 1 inputs"),
        (model("(float[1] x) => (float[1] y) { y = Concat(x) }"), "lacks its attribute axis"),
    ],
    ids=range(8),
)
def test_damaged_models(data, message):
    with pytest.raises(pu.FormatError, match=message):
        ort.InferenceSession(data)


def test_external_data(tmp_path):
    (folder := tmp_path / "model").mkdir()
    path, stored = folder / "layer.onnx", onnx.ModelProto.FromString(LAYER.SerializeToString())
    onnx.save(stored, path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    assert_like_onnxruntime(path, {"x": floats(2, 4)})
    with pytest.raises(pu.ArgumentError, match="Give the path"):
        ort.InferenceSession(path.read_bytes())
    (tmp_path / "other.bin").write_bytes(WEIGHT.tobytes())
    (folder / "link.bin").symlink_to(tmp_path / "other.bin")
    (folder / "short.bin").write_bytes(b"1234")
    outside = dict.fromkeys(["../other.bin", str(tmp_path / "other.bin"), "link.bin"], "outside the model's folder")
    for location, message in (outside | {"absent.bin": "can't be read", "short.bin": "0 to 48 of its 4"}).items():
        stored.graph.initializer[0].external_data[0].value = location
        path.write_bytes(stored.SerializeToString())
        with pytest.raises(pu.FormatError, match=message):
            ort.InferenceSession(path)


def test_a_built_program_tests_what_it_assumed(tmp_path):
    halved = model("(float[n] x) => (float[?, 2] y) { y = Reshape(x, shape) }", shape=[-1, 2])
    ort.build(halved, example_shapes={"x": [8]}).save(tmp_path / "halved.pmx")
    loaded, x = pu.load(tmp_path / "halved.pmx"), floats(6)
    np.testing.assert_array_equal(loaded(x), x.reshape(3, 2))
    with pytest.raises(pu.ArgumentError, match="n is 5, but the model was built assuming"):
        loaded(floats(5))
    with pytest.warns(UserWarning, match="matches the model only if"):
        ort.pipeline(halved, example_shapes={"x": [8]})
    with pytest.raises(pu.UnsupportedError, match=r"Node 'y' \(NonZero\).* use an InferenceSession"):
        ort.build(SET_PLACES)


def test_a_build_guesses_sizes_that_keep_the_batch_open():
    stateful = model("(float[?, 3] x, float[2, ?, 3] state) => (float[2, ?, 3] y) { y = Add(x, state) }")
    x, state = floats(5, 3), floats(2, 5, 3)
    np.testing.assert_array_equal(pu.Executable(ort.build(stateful))(x, state), x + state)


def test_compare_finds_the_first_wrong_node(monkeypatch):
    from pumice.apps.nn import registry

    chain, feeds = model("(float[3] x) => (float[3] y) { a = Sin(x) b = Softsign(a) y = Exp(b) }"), {"x": floats(3)}
    assert str(nn.compare(chain, feeds)).startswith("All 3 nodes agree with ONNX Runtime")
    monkeypatch.setattr(registry, "_definitions", registry.definitions())
    nn.operator("onnx::Softsign")(lambda x: nn.pointwise(pu.tanh, x))
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    broken = nn.compare(chain, feeds)
    assert (broken.first_divergence.name, broken.reference) == ("b", "ONNX's reference evaluator")


def test_the_command_line(tmp_path, monkeypatch):
    def pumice(line):
        result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.output

    monkeypatch.chdir(tmp_path)
    onnx.save(LAYER, "layer.onnx"), onnx.save(SET_PLACES, "places.onnx")
    np.save("x.npy", x := floats(5, 4)), np.save("flags.npy", np.float32([0, 2, 3]))
    assert "[[1 2]]" in pumice("run places.onnx x=flags.npy")
    pumice("build layer.onnx shapes=x:16x4 --emit c,pmx -o .")
    assert "layer_destroy" in (tmp_path / "layer.h").read_text()
    for source in "layer.onnx", "layer.pmx":
        pumice(f"run {source} x=x.npy -o z=z.npy")
        np.testing.assert_allclose(np.load("z.npy"), (x @ WEIGHT).clip(0), atol=1e-5)
    assert "MatMul" in pumice("explain layer.onnx --target portable")
    assert "ms tuned" in pumice("tune layer.onnx batch=4 --budget 0 --no-save")


@pytest.mark.slow
def test_pytorch_is_never_imported(tmp_path):
    onnx.save(LAYER, tmp_path / "layer.onnx")
    script = """
import sys
from concurrent.futures import ThreadPoolExecutor
sys.modules["torch"] = None
import numpy as np
from pumice.apps import nn, onnx
feeds = {"x": np.ones((2, 4), np.float32)}
assert onnx.InferenceSession("layer.onnx").run(None, feeds)[0].shape == (2, 3)
assert nn.compare("layer.onnx", feeds).first_divergence is None
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.slow
def test_half_precision_rounds_the_operands_of_products():
    layer = model(
        "(float[t, 1, 8] x) => (y) { h = GRU<hidden_size=16>(x, w, r) y = MatMul(h, out) }",
        w=floats(1, 48, 8) / 3, r=floats(1, 48, 16) / 4, out=floats(16, 32),
    )  # fmt: skip
    feeds = {"x": floats(9, 1, 8)}
    (found,), (expected,) = (
        ort.InferenceSession(layer, precision="fp16").run(None, feeds),
        reference(layer).run(None, feeds),
    )
    assert 1e-5 < abs(found - expected).max() < 1e-2


def test_threads_share_a_session():
    session, feeds = ort.InferenceSession(SET_PLACES), [{"x": floats(n).clip(0)} for n in range(20, 36)]
    with ThreadPoolExecutor(4) as pool:
        for feed, (found,) in zip(feeds, pool.map(lambda feed: session.run(None, feed), feeds)):
            np.testing.assert_array_equal(found, np.nonzero(feed["x"]))
