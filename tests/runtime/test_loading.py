import dataclasses

import numpy as np
import pumice as pu
import pytest
from pumice.runtime import cache
from pumice.runtime.dtypes import DTYPES
from pumice.runtime.execution.executable import Executable
from pumice.runtime.format.program import BarrierStep, BufferSpec, HostValue, Image
from pumice.runtime.spirv_tools import validation_enabled
from pumice.runtime.vulkan.instance import validation_messages
from runtime_support import Spy, built, chain, load, plus_one, random_floats


def test_the_pipeline_cache_persists_and_a_bad_one_costs_only_time(device, monkeypatch, tmp_path):
    monkeypatch.setenv("PUMICE_CACHE_DIR", str(tmp_path))
    creations = Spy(monkeypatch, "vkCreatePipelineCache")

    def loads_warm():
        assert load(plus_one, device)(np.ones(1, np.float32)) == 2
        return creations.calls[-1][1].initialDataSize > 0

    assert not loads_warm() and loads_warm()
    (entry,) = (tmp_path / "pipelines").iterdir()
    whole = entry.read_bytes()
    cache.write("other", "foreign", whole[32:])
    for content in (b"", whole[:-1], whole[:-1] + bytes([whole[-1] ^ 1]), (tmp_path / "other/foreign").read_bytes()):
        entry.write_bytes(content)
        assert not loads_warm()
    assert loads_warm()
    monkeypatch.setattr(device._context.capabilities, "driver_key", "a newer driver")
    assert not loads_warm()
    monkeypatch.setenv("PUMICE_CACHE_DIR", str(entry))  # a file, under which not even root can write
    assert not loads_warm()


def test_the_cache_is_trimmed(monkeypatch, tmp_path):
    monkeypatch.setenv("PUMICE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "_MAX_BYTES_PER_KIND", 3000)
    for key in ("a", "b", "c", "00"):
        cache.write("things", key, bytes(1000))
    assert len(list((tmp_path / "things").iterdir())) == 2


def test_every_unmet_need_is_listed_at_once(swiftshader):
    program = built(plus_one, pu.Target.portable())
    demands = {"features": frozenset({"int8", "float64"}), "shared_bytes": 1 << 20, "subgroup_size": 64}
    kernel = dataclasses.replace(program.kernels[0], workgroup_size=(64, 64, 1), **demands)
    with pytest.raises(pu.UnsupportedError) as caught:
        Executable(dataclasses.replace(program, kernels=(kernel,)), swiftshader)
    for need in ("int8", "float64", "1048576 bytes of shared", "subgroups of 64", "4096 invocations", kernel.name):
        assert need in str(caught.value)


def with_many_constants(program):
    """Adds a buffer, a 2D image and a 3D image of each dtype that has a format."""
    numbers = {n: len(program.values) + n for n in range(100)}
    constants, buffers, images = list(program.constants), list(program.buffers), list(program.images)
    for dtype in (dtype for dtype in DTYPES.values() if dtype.bits <= 32):
        for extent in (None, (5, 3), (3, 2, 2)):
            count = 4 * int(np.prod(extent)) if extent else 7
            if extent:
                images.append(Image("image", dtype, tuple(numbers[n] for n in extent), len(constants)))
            else:
                buffers.append(BufferSpec("buffer", "constant", numbers[count * dtype.itemsize], len(constants)))
            constants.append((np.abs(random_floats(count)) % 100).astype(dtype.numpy))
    values = program.values + tuple(HostValue("const", (n,)) for n in numbers)
    return dataclasses.replace(
        program, values=values, constants=tuple(constants), buffers=tuple(buffers), images=tuple(images)
    )


@pytest.mark.parametrize(
    ("quirks", "most_submissions", "least_submissions"),
    [("", 2, 2), ("staged_transfers", 2, 2), ("serial_prepack", 31, 21), ("serial_prepack,staged_transfers", 31, 31)],
)
def test_every_constant_reads_back(monkeypatch, quirks, most_submissions, least_submissions):
    monkeypatch.setenv("PUMICE_QUIRKS", quirks)
    with pu.Device() as device:
        program = with_many_constants(built(plus_one, device.target))
        loaded = Executable(program, device)._loaded
        assert least_submissions <= device._context.submitted <= most_submissions
        assert dict(loaded.read_constants()) == {i: data.tobytes() for i, data in enumerate(program.constants)}


def test_validation_notices_a_missing_barrier_exactly_when_it_is_on(own_device):
    program = chain(2, own_device.target)
    racing = tuple(step for step in program.steps if not isinstance(step, BarrierStep))
    Executable(dataclasses.replace(program, steps=racing), own_device)(random_floats(8))
    assert any("READ_AFTER_WRITE" in message for message in validation_messages) == validation_enabled()
    validation_messages.clear()


def test_the_driver_compiles_kernels_side_by_side_unless_they_are_cached(own_device, monkeypatch, tmp_path):
    monkeypatch.setenv("PUMICE_JOBS", "3")
    monkeypatch.setenv("PUMICE_CACHE_DIR", str(tmp_path))
    program, a = chain(4, own_device.target), random_floats(1000)
    creations = Spy(monkeypatch, "vkCreateComputePipelines")
    for batches in ([1, 1, 1, 1], [4]):
        creations.calls.clear()
        np.testing.assert_array_equal(pu.Executable(program, own_device)(a), a + 10)
        assert [arguments[2] for arguments in creations.calls] == batches
