"""The C runtime against the Python one and NumPy, on a frozen program with every kind of step."""

import ctypes as c
import dataclasses
import os
import re
import resource

import numpy as np
import pumice as pu
import pytest
from aot import everything
from aot.support import (
    ARGUMENT,
    DEVICE,
    FORMAT,
    MEMORY,
    RUNTIME,
    UNSUPPORTED,
    CError,
    LoadOptions,
    Vulkan,
    assert_same_bits,
    cc,
    described,
    frozen,
    spied,
)
from pumice.aot import c_device_tables
from pumice.runtime.execution.budget import FIRST_INVOCATIONS, TARGET_SECONDS
from pumice.runtime.execution.executable import Executable
from pumice.runtime.format.program import MAX_EXTENT, SUBMISSION_WORK, ArgumentCheck, HostValue
from pumice.runtime.spirv_tools import validation_enabled
from pumice.runtime.target import FEATURES, MatrixShape
from pumice.runtime.vulkan.vk import vk
from runtime_support import costly, limit_address_space, overstated, wide_grid

SWITCHES = "no_matrix_units", "no_subgroups", "no_subgroups,no_float16,-no_subgroups"


def assert_right(loaded, **options):
    arguments = everything.arguments(**options)
    expected = everything.expected(*arguments)
    assert_same_bits(loaded(*arguments), expected)


def test_every_kind_of_step_at_changing_sizes(each_c_device):
    loaded = each_c_device.load(frozen())
    # The fourth has a grid over 65,535 and outgrows all memory; the fifth takes several submissions.
    for n, m, turns in [(37, 10, 3), (1, 0, 0), (4096, 2, -1), (37, 600_000, 1), (5, 4, 200), (37, 10, 3)]:
        assert_right(loaded, n=n, m=m, turns=turns)


def test_a_costly_kernel_is_cut_into_submissions(open_c, device):
    spy, opened = spied(open_c)
    loaded = opened.load(overstated(costly(device.target), 2 * SUBMISSION_WORK * device.target.compute_units))
    spy.submits.clear()
    np.testing.assert_array_equal(loaded(np.ones(3, np.float32)), 3 + 3 * np.arange(32768))
    assert len(spy.submits) == 2


def test_commands_are_recorded_once_for_each_set_of_buffers(open_c):
    spy, device = spied(open_c)
    loaded = device.load(frozen())
    for seed in range(6):  # which changes a Param too
        assert_right(loaded, m=10 + 2 * (seed % 2), seed=seed)
    assert len(spy.recorded) == 1
    a, *others = everything.arguments()
    buffers = [device.buffer(a) for _ in range(40)]  # more than are kept
    for buffer in [*buffers, buffers[-1], buffers[0]]:
        expected = everything.expected(a, *others)
        assert_same_bits(loaded(described(a, buffer), *others), expected)
    assert len(spy.recorded) == 1 + 40 + 1


@pytest.mark.parametrize("offset", [0, 4, 256])
def test_buffers_at_any_offset_are_written_and_nothing_beside_them(each_c_device, offset):
    a, total, *numbers = arguments = everything.arguments()
    expected = everything.expected(*arguments)
    guard = np.full(offset // 4, -7, np.int32), np.full(9, -7, np.int32)
    arrays = a, total, np.zeros_like(expected[1]), np.zeros_like(expected[2])
    buffers = [each_c_device.buffer(np.concatenate([guard[0], array, guard[1]])) for array in arrays]
    views = [described(array, buffer, offset) for array, buffer in zip(arrays, buffers)]
    each_c_device.load(frozen()).call("run", *views[:2], *numbers, *views[2:])
    for buffer, content in zip(buffers, (a, *expected)):
        whole = np.concatenate([guard[0], content, guard[1]])
        assert_same_bits(each_c_device.read(buffer, whole), whole)


def without_trap():
    """A run then doesn't wait."""
    buffers = [dataclasses.replace(b, kind="temporary") if b.kind == "trap" else b for b in frozen().buffers]
    return dataclasses.replace(frozen(), buffers=tuple(buffers))


def test_calls_in_flight_keep_their_own_params_and_host_inputs(each_c_device):
    loaded, (a, total, *_) = each_c_device.load(without_trap()), everything.arguments(n=8)
    ramps, tail = np.zeros((80, 64), np.int32), np.zeros(4, np.int32)
    buffers = [each_c_device.buffer(array) for array in (a, total, ramps, tail)]
    for i in range(80):
        given, _, *numbers = everything.arguments(n=8, m=64, turns=1, seed=i * (i >= 40))
        numbers[0] += i
        source = described(a, buffers[0]) if i < 40 else given
        outputs = described(ramps[0], buffers[2], 256 * (i // 20)), described(tail, buffers[3])
        loaded.call("run", source, described(total, buffers[1]), *numbers, *outputs)
        total, ramps[i // 20], _ = everything.expected(given, total, *numbers)
    assert_same_bits((each_c_device.read(buffers[1], total), each_c_device.read(buffers[2], ramps)), (total, ramps))


def test_an_output_may_overlap_an_input_but_not_another_output(c_device):
    a, total, *numbers = arguments = everything.arguments(n=64, m=64)
    expected, loaded, shared = everything.expected(*arguments), c_device.load(frozen()), c_device.buffer(a)
    tail = np.zeros(32, np.int32)
    loaded.call("run", described(a, shared), total, *numbers, described(a, shared), tail)
    assert_same_bits((total, c_device.read(shared, a), tail), expected)
    for ramp, tail in [(a, a[32:]), (described(a, shared), described(a[32:], shared, 128))]:
        with pytest.raises(CError, match=r"'ramp'.*'tail'.*overlap"):
            loaded.call("run", a, total, *numbers, ramp, tail)


def ints(*shape):
    return np.zeros(shape, np.int32)


REFUSALS = {
    "dtype": (
        {0: np.zeros(37, np.float32)},
        r"'a' \(declared at everything.py:1\) has dtype f\w*32, but i32 is needed",
    ),
    "rank": ({0: ints(37, 1)}, "rank 2, but rank 1 is needed"),
    "shape": ({1: ints(36)}, r"'total'.* has shape \(36,\), but \(37,\) is needed when N = 37, M = 10\."),
    "max": ({0: ints(4097)}, r"Size 'N' is 4097, from axis 0 of .rgument 'a'.*, but its max is 4096"),
    "multiple": ({6: 3}, "Size 'M' is 3, but must be a multiple of 2"),
    "negative": ({6: -2}, "'M' is -2, which is out of range"),
    "check": ({0: ints(0), 1: ints(0)}, re.escape("'a' has 0 elements, but needs 1; {2} and {x} are text.")),
    "steps": ({5: 2**31 - 1}, "too large for .* steps in one run"),
    "trap": ({0: np.full(37, -1, np.int32)}, r"^'a' holds -1\.$"),
}


def test_bad_calls_are_refused_as_python_refuses_them(c_device, device):
    in_c, in_python = c_device.load(frozen()), Executable(frozen(), device)
    for changes, message in REFUSALS.values():
        arguments = [changes.get(i, given) for i, given in enumerate(everything.arguments())]
        before = arguments[1].copy()
        with pytest.raises(pu.ArgumentError, match=message):
            in_python(*arguments[:-1], M=arguments[-1])
        with pytest.raises(CError, match=message) as caught:
            in_c(*arguments)
        assert c_device.errors == [(ARGUMENT, str(caught.value))]
        assert_same_bits(arguments[1], before)
        c_device.errors.clear()
    assert_right(in_c)


def test_arrays_that_only_c_can_get_wrong_are_refused(c_device, open_c):
    loaded, (*inputs,), tail = c_device.load(frozen()), everything.arguments(), ints(18)
    small, foreign, huge = c_device.buffer(ints(10)), open_c().buffer(ints(10)), described(ints(1))
    nowhere, twice, negative = described(ints(10)), described(ints(10), small), described(ints(1))
    nowhere.host, twice.host, huge.shape[0], negative.shape[0] = None, tail.ctypes.data, 2**62, -1
    for ramp, message in [
        (None, "Output 'ramp' .* is NULL"),
        (ints(11), r"has shape \(11,\), but \(10,\) is needed"),
        (nowhere, "has no memory"),
        (twice, "both host memory and a buffer"),
        (described(ints(10), small, 4), "needs 40 bytes at offset 4, but its buffer has 40"),
        (described(ints(10), small, 2**64 - 4), "but its buffer has 40"),
        (described(ints(10), foreign), "another device"),
    ]:
        with pytest.raises(CError, match=message):
            loaded.call("run", *inputs, ramp, tail)
    for a, message in [(huge, f"limit is {MAX_EXTENT}"), (negative, "negative shape"), (None, "is NULL")]:
        with pytest.raises(CError, match=message):
            loaded.call("run", a, *inputs[1:], ints(10), tail)
    with pytest.raises(CError, match="don't fit a buffer of 40"):
        c_device.read(small, ints(11))


def test_values_are_exact_or_refused(c_device):
    values = [*frozen().values, HostValue("param", (2,)), HostValue("param", (3,)), HostValue("const", (0,))]
    wide, small, zero = range(len(values) - 3, len(values))
    values += [HostValue(op, (wide, small)) for op in ("add", "mul", "div", "mod", "min", "max", "lt", "eq")]
    report = ArgumentCheck(zero, " ".join(f"{{{i}}}" for i in range(8)), tuple(range(zero + 1, len(values))))
    loaded = c_device.load(dataclasses.replace(frozen(), values=tuple(values), checks=(report,)))
    for a in (-(2**63), -(2**56), -(2**56) - 1, -7, -1, 0, 7, 2**56, 2**63 - 1):
        for b in (-128, -2, -1, 0, 1, 7, 127):
            exact = [a + b, a * b, b and a // b, b and a % b, min(a, b), max(a, b), int(a < b), int(a == b)]
            fits = all(-(2**63) <= number < 2**63 for number in exact)
            with pytest.raises(CError, match=f"^{' '.join(map(str, exact))}$" if fits else "overflow 64 bits"):
                loaded(ints(1), ints(1), a, b, 0.0, 0, 0)


def product_on_matrix_units(shape):
    y, x, k = pu.Var("y"), pu.Var("x"), pu.RVar("k", shape.depth)
    a, b = pu.Input("a", pu.f16, (shape.rows, shape.depth)), pu.Input("b", pu.f16, (shape.depth, shape.columns))
    product, schedule = pu.Func("product", (shape.rows, shape.columns)), pu.Schedule()
    product[y, x] = pu.sum(pu.cast(pu.f32, a[y, k]) * pu.cast(pu.f32, b[k, x]), k)
    schedule[product].update(0).tensorize(y, x, k)
    target = dataclasses.replace(pu.Target.named("nvidia-hopper"), matrix_shapes=(shape,))
    return pu.build(product, schedule=schedule, target=target).kernels[-1]


def test_every_unmet_need_is_listed_at_once(c_device, device):
    first, *others = frozen().kernels
    features, shape = frozenset({"time_travel", "cooperative_matrix"}), MatrixShape(32, 8, 64, pu.f16, pu.f32)
    limits = {"workgroup_size": (4096, 1, 1), "shared_bytes": 1 << 24, "subgroup_size": 512}
    greedy = dataclasses.replace(first, spirv=product_on_matrix_units(shape).spirv, features=features, **limits)
    target = pu.Target(vulkan_version=(1, 9), matrix_shapes=(shape, *device.target.matrix_shapes))
    program = dataclasses.replace(frozen(), kernels=(greedy, *others), target=target)
    with pytest.raises(pu.UnsupportedError) as in_python:
        Executable(program, device)
    with pytest.raises(CError) as in_c:
        c_device.load(program)
    needs = [sorted(re.findall(r"^  - ([^;(\n]*[^;( \n])", str(each.value), re.M)) for each in (in_python, in_c)]
    assert in_c.value.status == UNSUPPORTED and needs[0] == needs[1] and len(needs[0]) >= 7


@pytest.mark.parametrize(
    ("name", "quirks"),
    [("0", ""), ("swiftshader", ""), *(("0", quirks) for quirks in SWITCHES)],
)
def test_both_runtimes_find_the_same_features(open_c, monkeypatch, name, quirks):
    monkeypatch.setenv("PUMICE_QUIRKS", quirks)
    with pu.Device(name) as device:
        first, *others = frozen().kernels
    kernels = dataclasses.replace(first, features=frozenset({*FEATURES, "unknown"})), *others
    with pytest.raises(CError) as caught:
        open_c(name=str(device.info.index).encode()).load(dataclasses.replace(frozen(), kernels=kernels))
    assert FEATURES.keys() - re.findall(r"the feature (\w+)", str(caught.value)) == device.target.features


def test_the_c_runtime_has_pythons_tables():
    assert c_device_tables.header_path().read_text() == c_device_tables.header_text(), "Run `make api`."


@pytest.mark.parametrize("system", ["__APPLE__", "__ANDROID__"])
def test_the_loader_search_of_other_systems_compiles(system, tmp_path):
    cc(f"-D{system}", "-c", RUNTIME / "pumice_platform.c", cwd=tmp_path)


def test_short_submissions_start_small_and_follow_the_measured_time(open_c, device, monkeypatch):
    monkeypatch.setenv("PUMICE_QUIRKS", "short_submissions")
    spy, opened = spied(open_c)
    program, a = wide_grid(device.target, 4 * FIRST_INVOCATIONS)
    loaded, counts = opened.load(program), []
    for delay in (8 * TARGET_SECONDS, 0):
        spy.submits.clear()
        spy.delays = [delay]
        np.testing.assert_array_equal(loaded(a), a + 1)
        counts.append(len(spy.submits))
    assert counts[0] == 4 and counts[1] >= 16


def test_short_calls_are_awaited_without_fences(open_c, device, monkeypatch):
    monkeypatch.setenv("PUMICE_QUIRKS", "slow_fences")
    spy, opened = spied(open_c)
    program, a = wide_grid(device.target, 4096)
    loaded = opened.load(program)
    for is_short, turns, submits_and_fences in ((True, 150, (150, 4)), (False, 3, (6, 3))):
        spy.submits.clear()
        spy.event_is_in_time = is_short
        for turn in range(turns):
            np.testing.assert_array_equal(loaded(a + turn), a + turn + 1)
        fenced = [bool(fence) for _, _, _, fence in spy.submits]
        assert (len(fenced), sum(fenced)) == submits_and_fences


def test_a_device_that_cant_be_opened_says_why(open_c, monkeypatch, tmp_path):
    for variable, value, message in [
        ("PUMICE_DEVICE", "abacus", r"No device matches 'abacus' \(from PUMICE_DEVICE\).* 0: "),
        ("PUMICE_DEVICE", "31", "No device matches"),
        ("PUMICE_QUIRKS", "short_loops, nonsense", "names nonsense. The quirks are serial_prepack, "),
        ("PUMICE_VULKAN_LOADER", str(tmp_path / "missing.so"), "loader could not be opened"),
        ("VK_DRIVER_FILES", str(tmp_path / "missing.json"), "No Vulkan 1.1 device"),
    ]:
        with monkeypatch.context() as patch, pytest.raises(CError, match=message) as caught:
            patch.setenv(variable, value)
            open_c()
        assert caught.value.status == DEVICE


def test_the_callers_own_device_queue_and_buffers(open_c, device):
    def address(handle):
        return int(vk.ffi.cast("uintptr_t", handle))

    context = device._context
    handles = context.instance.handle, device.info.handle, context.handle, context._queue
    given = Vulkan(**dict(zip(("instance", "physical_device", "device", "queue"), map(address, handles))))
    borrowed = open_c(vulkan=c.addressof(given))
    a, total, *numbers = arguments = everything.arguments()
    expected = everything.expected(*arguments)
    resident = [device.array(array) for array in (a, total, *map(np.zeros_like, expected[1:]))]
    views = []
    for array in resident:
        block, offset, _ = array._span
        wrapped = borrowed.own(borrowed.api.pumice_buffer_destroy, c.c_void_p())
        handle, nbytes = c.c_void_p(address(block.buffer)), c.c_uint64(block.size)
        borrowed.check(borrowed.api.pumice_buffer_wrap(borrowed.handle, handle, nbytes, c.byref(wrapped)))
        views.append(described(array.numpy(), wrapped, offset))
    borrowed.load(frozen()).call("run", *views[:2], *numbers, *views[2:])
    assert_same_bits(tuple(array.numpy() for array in resident[1:]), expected)

    kernels = tuple(dataclasses.replace(kernel, features=frozenset({"int8", "int64"})) for kernel in frozen().kernels)
    demanding = dataclasses.replace(frozen(), kernels=kernels)
    with pytest.raises(CError, match=r"(?s)int64.*int8.*device_info"):
        borrowed.load(demanding)
    info = vk.ffi.new("VkDeviceCreateInfo*", {"pNext": context.capabilities.enabled_features})
    given.device_info, given.api_version = address(info), 1 << 22 | 3 << 12
    assert_right(open_c(vulkan=c.addressof(given)).load(demanding))
    given.queue = None
    with pytest.raises(CError, match="incomplete"):
        open_c(vulkan=c.addressof(given))


def test_all_pipelines_come_from_one_call_unless_asked(open_c):
    spy, device = spied(open_c)
    assert_right(device.load(frozen()))
    assert_right(device.load(frozen(), LoadOptions(one_by_one=True)))
    assert spy.batches == [5, 1, 1, 1, 1, 1]


def test_the_pipeline_cache_persists_and_a_bad_one_costs_only_time(open_c, tmp_path):
    spy, device = spied(open_c, cache_directory=os.fsencode(tmp_path / "new" / "cache"))

    def cached_bytes(program=None):
        device.load(program or frozen())
        return spy.cache_sizes[-1]

    assert cached_bytes() == 0 and cached_bytes() > 0
    (entry,) = (path for path in tmp_path.rglob("*") if path.is_file())
    good = entry.read_bytes()
    assert cached_bytes(dataclasses.replace(frozen(), kernels=frozen().kernels * 2)) == 0
    (foreign,) = set(entry.parent.iterdir()) - {entry}
    for bad in (b"", good[:-1], good[:-1] + bytes([good[-1] ^ 1]), b"\xff" * 64, foreign.read_bytes()):
        entry.write_bytes(bad)
        assert cached_bytes() == 0 and cached_bytes() > 0
    for unusable in (entry / "under a file", ""):
        assert_right(open_c(cache_directory=os.fsencode(unusable)).load(frozen()))
    assert set(entry.parent.iterdir()) == {entry, foreign} and not device.errors


def test_weights_come_from_a_file_or_memory_and_are_checked(each_c_device, tmp_path, monkeypatch):
    def load(**options):
        return each_c_device.load(frozen(), LoadOptions(**options), embed_weights=False)

    weights = each_c_device.load(frozen(), embed_weights=False).header.with_suffix(".weights").read_bytes()
    assert_right(load(weights=weights, weights_nbytes=len(weights)))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(CError, match=r"can't be read from everything\.weights"):
        load()
    for bad in (weights[:-1], b"\1" + weights[1:], weights[:-1] + b"\1"):
        (tmp_path / "everything.weights").write_bytes(bad)
        for options in ({}, {"weights": bad, "weights_nbytes": len(bad)}):
            with pytest.raises(CError, match="damaged, or come from another build") as caught:
                load(**options)
            assert caught.value.status == FORMAT
    (tmp_path / "everything.weights").write_bytes(weights)
    assert_right(load())


def test_data_larger_than_the_staging_buffer(open_c, monkeypatch):
    monkeypatch.setenv("PUMICE_QUIRKS", "staged_transfers")
    device, data = open_c(), np.arange((33 << 18) + 1, dtype=np.int32)
    assert_same_bits(device.read(device.buffer(data), data), data)
    lookup, texture = frozen().constants
    assert_right(device.load(dataclasses.replace(frozen(), constants=(np.concatenate([lookup, data]), texture))))


@pytest.mark.skipif(not validation_enabled(), reason="PUMICE_VALIDATE is off")
def test_the_layers_watch_the_c_runtime(c_device, capfd):
    """Otherwise no other test here could fail on their account."""
    unbound = tuple(dataclasses.replace(kernel, offset_grid=False) for kernel in frozen().kernels)
    c_device.load(dataclasses.replace(frozen(), kernels=unbound))
    assert "Validation Error" in capfd.readouterr().out


@pytest.mark.parametrize("quirks", ["", "staged_transfers"])
def test_a_limit_on_address_space_gives_an_error(open_c, monkeypatch, quirks):
    monkeypatch.setenv("PUMICE_QUIRKS", quirks)
    device, large = open_c(name=b"lavapipe"), np.broadcast_to(np.uint8(0), 400 << 20)
    before = resource.getrlimit(resource.RLIMIT_AS)
    limit_address_space(200 << 20)
    try:
        with pytest.raises(CError, match="memory") as caught:
            device.buffer(large)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
    assert caught.value.status == MEMORY
