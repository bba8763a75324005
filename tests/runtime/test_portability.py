"""What the runtime does on other makers' GPUs and other systems, forced on here."""

import re
from pathlib import Path

import numpy as np
import pumice as pu
import pytest
from pumice.apps import linalg
from pumice.runtime import driver, quirks
from pumice.runtime.execution import budget
from pumice.runtime.format.spirv_scan import reads_workgroup_count
from pumice.runtime.quirks import QUIRKS, DriverIdentity, active_quirks
from pumice.runtime.target import FEATURES
from pumice.runtime.vulkan import features, loader
from pumice.runtime.vulkan.capabilities import Capabilities
from pumice.runtime.vulkan.memory_types import MemoryType, choose_memory
from pumice.runtime.vulkan.vk import vk
from runtime_support import (
    GRID_SHAPE,
    Spy,
    chain,
    fixed_grid,
    load,
    output_of,
    plus_one,
    random_floats,
    start_python,
    wide_grid,
)

NVIDIA, RADV, HONEYKRISP = 0x10DE, 3, 26
ONLY_32, INDEPENDENT, ALL_TIED = range(3)  # These are the values of VkShaderFloatControlsIndependence.
SLOW_DOT, NARROW = frozenset({"slow_mixed_dot"}), frozenset({"narrow_subgroups"})


@pytest.mark.parametrize(
    ("identity", "expected"),
    [
        (DriverIdentity(NVIDIA, traits=SLOW_DOT), "slow_rounding_mode"),
        (DriverIdentity(quirks.IMAGINATION), "serial_prepack"),
        (DriverIdentity(quirks.MESA, quirks.LAVAPIPE, 22 << 22), "short_loops"),
        (DriverIdentity(quirks.MESA, quirks.LAVAPIPE, 26 << 22 | 2 << 12, NARROW), None),
        (DriverIdentity(quirks.MESA, HONEYKRISP, 25 << 22, frozenset({"integrated"})), "short_submissions"),
        (DriverIdentity(quirks.AMD, quirks.AMD_PROPRIETARY, traits=SLOW_DOT), "no_matrix_units"),
        (DriverIdentity(quirks.AMD, quirks.AMD_OPEN_SOURCE, traits=SLOW_DOT), "no_matrix_units"),
        (DriverIdentity(quirks.AMD, quirks.AMD_PROPRIETARY), None),
        (DriverIdentity(quirks.AMD, RADV, traits=SLOW_DOT), None),
        (DriverIdentity(quirks.INTEL, traits=NARROW), "no_matrix_units"),
        (DriverIdentity(quirks.INTEL), None),
    ],
)
def test_quirks_follow_the_driver(monkeypatch, identity, expected):
    monkeypatch.delenv("PUMICE_QUIRKS", raising=False)
    considered = {"serial_prepack", "short_loops", "short_submissions", "no_matrix_units", "slow_rounding_mode"}
    assert active_quirks(identity) & considered == {expected} - {None}


def test_quirks_can_be_forced_on_and_off(monkeypatch):
    monkeypatch.setenv("PUMICE_QUIRKS", "short_loops, -serial_prepack")
    assert {"short_loops", "serial_prepack"} & active_quirks(DriverIdentity(quirks.IMAGINATION)) == {"short_loops"}
    with pu.Device() as forced:
        assert "short_loops" in forced.quirks & forced.target.quirks
    monkeypatch.setenv("PUMICE_QUIRKS", "serial_repack")
    with pytest.raises(pu.DeviceError, match=r"serial_repack.*serial_prepack"):
        pu.Device()


def product_and_softmax(device):
    """Runs an f16 product and a row reduction, checks them, and returns the features that their kernels use."""
    a = np.random.default_rng(0).integers(-3, 4, (32, 32)).astype(np.float16)
    operand, used = pu.Input("a", pu.f16, a.shape), set()
    softmax = np.exp(a.astype(float)) / np.exp(a.astype(float)).sum(axis=1, keepdims=True)
    for layer, expected in [(linalg.Matmul(operand, operand), a @ a), (linalg.Softmax(operand), softmax)]:
        compiled = pu.compile(layer.out, schedule=layer.schedule(device.target), device=device)
        np.testing.assert_allclose(compiled(a), expected, rtol=2e-3)
        used.update(*(kernel.features for kernel in compiled.program.kernels))
    return used


@pytest.mark.parametrize("name", [name for name, quirk in QUIRKS.items() if quirk.hides])
def test_a_switch_turns_its_features_off(device, monkeypatch, name):
    monkeypatch.setenv("PUMICE_QUIRKS", name)
    hidden = set(QUIRKS[name].hides)
    with pu.Device() as limited:
        assert hidden & device.target.features and not hidden & limited.target.features
        assert not hidden & product_and_softmax(limited)
        assert bool(limited.target.matrix_shapes) == ("cooperative_matrix" in limited.target.features)


def test_a_device_with_one_subgroup_size_needs_no_pin(monkeypatch):
    real = Capabilities._property
    monkeypatch.setattr(
        Capabilities, "_property", lambda self, name, *rest: 0 if "required" in name else real(self, name, *rest)
    )
    create, pins = vk.vkCreateComputePipelines, []

    def noting(device, cache, count, infos, *rest):
        pins.extend(infos[i].stage.pNext != vk.NULL for i in range(count))
        return create(device, cache, count, infos, *rest)

    monkeypatch.setattr(vk, "vkCreateComputePipelines", noting)
    with pu.Device("lavapipe") as fixed:
        assert "subgroups" in product_and_softmax(fixed)
    assert pins and not any(pins)


def test_the_feature_tables_agree_with_vulkans_headers():
    assert features.REQUIRED_FLAGS.keys() | features.FLOAT_CONTROLS.keys() == FEATURES.keys()
    names = vk.ffi.typeof("VkStructureType").elements
    structs = {name.lower(): name for name in vk.ffi.list_types()[0]}
    known = [extension for extension in features.EXTENSIONS if extension.flags and extension.feature_type in names]
    assert len(known) >= 11
    for extension in known:
        struct = structs[re.sub("STRUCTURE_TYPE|_", "", names[extension.feature_type]).lower()]
        offsets = [vk.ffi.offsetof(struct, flag) for flag in extension.flags]
        assert offsets == [vk.ffi.sizeof("VkBaseInStructure") + 4 * i for i in range(len(offsets))]


@pytest.mark.parametrize(
    ("independence", "types", "offered", "usable"),
    [
        (INDEPENDENT, (16, 64), {16}, {16}),
        (ONLY_32, (16, 64), {16, 32}, {32}),
        (ONLY_32, (16,), {16, 32}, {16, 32}),
        (ALL_TIED, (16, 64), {16, 64}, set()),
        (ALL_TIED, (16, 64), {16, 32, 64}, {16, 32, 64}),
        (ALL_TIED, (), {16, 32}, {32}),
    ],
)
def test_widths_that_share_a_rounding_mode_are_offered_together(independence, types, offered, usable):
    names = {f"round_even{bits}" for bits in offered}
    unusable = features.unusable_rounding(names | {f"float{bits}" for bits in types}, independence)
    assert names - unusable == {f"round_even{bits}" for bits in usable}


@pytest.mark.parametrize(
    ("kind", "types", "expected"),
    [
        pytest.param("discrete", [(1, 24), (6, 32), (7, 24), (14, 32)], (0, 3, False, False), id="RDNA3"),
        pytest.param("integrated", [(1, 2), (6, 1), (7, 2), (14, 1)], (2, 3, True, False), id="Renoir"),
        pytest.param("integrated", [(1, 8), (6, 8), (7, 1), (14, 8)], (0, 3, False, False), id="a small window"),
        pytest.param("integrated", [(7, 2), (11, 2)], (0, 0, True, True), id="Lunar Lake"),
        pytest.param("integrated", [(7, 4), (15, 4), (11, 4)], (1, 1, True, True), id="Adreno"),
        pytest.param("virtual", [(1, 4), (7, 4), (14, 4)], (0, 2, False, False), id="a virtual GPU"),
    ],
)
def test_memory_is_mapped_where_it_is_shared(kind, types, expected):
    types = {index: MemoryType(*entry) for index, entry in enumerate(types)}
    assert choose_memory(types, kind, ()) == expected
    assert not choose_memory(types, kind, ["staged_transfers"]).is_unified


def test_with_uncached_memory_a_call_still_copies_nothing(monkeypatch):
    monkeypatch.setenv("PUMICE_QUIRKS", "uncached_memory")
    copies, a = Spy(monkeypatch, "vkCmdCopyBuffer"), random_floats(100)
    with pu.Device("lavapipe") as uncached:
        np.testing.assert_array_equal(load(plus_one, uncached)(a), a + 1)
        resident = uncached.array(a)
        assert not copies.calls
        np.testing.assert_array_equal(resident.numpy(), a)
        assert len(copies.calls) == 1


@pytest.mark.parametrize(("seconds_for_all", "last_count"), [(0.001, 1), (0.8, 8), (3.1, 32)])
def test_submissions_are_sized_by_their_measured_time(small_device, monkeypatch, seconds_for_all, last_count):
    total = 8 * budget.FIRST_INVOCATIONS
    program, a = wide_grid(small_device.target, total)
    run, real, counts = pu.Executable(program, small_device), small_device._context.time, []
    timed_runs = set()

    def pretended(submission):
        real(submission)
        timed_runs.add(len(counts))
        return seconds_for_all * min(run._budget.invocations / total, 1)

    monkeypatch.setattr(small_device._context, "time", pretended)
    for _ in range(6):
        before = small_device._context.submitted
        np.testing.assert_array_equal(run(a := a + 1), a + 1)
        counts.append(small_device._context.submitted - before)
    assert (counts[0], counts[-1]) == (8, last_count) and 0 in timed_runs and 5 not in timed_runs


def test_a_kernel_that_reads_the_number_of_workgroups_is_not_cut_along_x(small_device, monkeypatch):
    program = fixed_grid(small_device.target, 1 << 20, lambda value: pu.cast(pu.f32, pu.cast(pu.f16, value / 3)))
    assert reads_workgroup_count(program.kernels[0].spirv)
    run, a = pu.Executable(program, small_device), 3 * random_floats(*GRID_SHAPE)
    monkeypatch.setattr(run._budget, "invocations", 32)
    pieces = Spy(monkeypatch, "vkCmdDispatchBase")
    np.testing.assert_array_equal(run(a), a / 3)
    assert len(pieces.calls) == 63


def test_runs_are_timed_without_timestamps(small_device, monkeypatch):
    stamps, a = Spy(monkeypatch, "vkCmdWriteTimestamp"), random_floats(1000)
    run = pu.Executable(chain(3, small_device.target), small_device)
    assert run.time(a) > 0
    assert [(step.name, step.seconds > 0) for step in run.profile(a).steps] == [(f"stage{i}", True) for i in range(3)]
    assert pu.tune(plus_one(), [a], budget=0, device=small_device, save=False)
    assert not stamps.calls


@pytest.mark.parametrize(
    ("system", "place", "advice"),
    [
        ("linux", "libvulkan.so.1", "pumice driver install"),
        ("win32", "vulkan-1.dll", "GPU's maker"),
        ("android", "libvulkan.so", "comes with the system"),
        ("darwin", "/opt/homebrew/lib/libvulkan.1.dylib", "brew install"),
        ("darwin", "/usr/local/lib/libMoltenVK.dylib", "brew install"),
    ],
)
def test_each_system_has_its_own_loader_and_advice(monkeypatch, system, place, advice):
    def open_library(path):
        if path not in present:
            raise OSError(f"{path} is missing")
        return path

    monkeypatch.setattr(driver, "system", lambda: system)
    monkeypatch.delenv("PUMICE_VULKAN_LOADER", raising=False)
    present = [place]
    assert loader.open_loader(open_library) == place
    present.clear()
    with pytest.raises(pu.DeviceError, match=advice) as caught:
        loader.open_loader(open_library)
    assert ("pumice driver install" in str(caught.value)) == (system == "linux")


def test_a_loader_that_is_named_is_the_only_one_tried(tmp_path):
    code = """
import pumice as pu
try:
    print(pu.Device().name)
except pu.DeviceError as error:
    print(error)
"""
    (tmp_path / "renamed.so").symlink_to(driver.location() / "lib" / "libvulkan.so.1")
    found, missing = (
        start_python(code, PUMICE_VULKAN_LOADER=str(tmp_path / name), PUMICE_VALIDATE="0")
        for name in ("renamed.so", "no.so")
    )
    assert output_of(found).strip() == pu.devices()[0].name
    assert re.search(r"no\.so.*PUMICE_VULKAN_LOADER", output_of(missing))


def test_the_manual_lists_every_quirk():
    page = (Path(__file__).parents[2] / "docs" / "runtime.md").read_text()
    assert [name for name in QUIRKS if f"| `{name}` |" not in page] == []
