"""Named targets, the families of devices, and device models as JSON."""

import json
from dataclasses import replace

import pumice as pu
import pytest
from auto import catalogue
from pumice.apps.bench.scientific import heat
from pumice.apps.imaging import APPS
from pumice.autoschedule import records
from pumice.runtime import calibration
from pumice.runtime.families import FAMILIES, identify_family
from pumice.runtime.profiles import PROFILES, find_target, target_from_json, target_to_json

SLOW_MEMORY = replace(FAMILIES["amd-rdna2"], byte_cost=77.0, reserved_registers=0)


def test_a_name_stands_for_its_target():
    product = catalogue.matmul(64, 64, 64)
    assert pu.Target.named("portable") == pu.Target.portable()
    assert pu.build(product, target="amd-rdna3").target == pu.Target.named("amd-rdna3")
    assert "tensorize" in str(pu.autoschedule(product, target="intel-arc"))
    with pytest.raises(pu.ArgumentError, match=r"no target named 'rdna3'.*amd-rdna3"):
        pu.build(product, target="rdna3")


@pytest.mark.parametrize(
    ("name", "vendor_id", "min_subgroup_size", "features", "matrix_columns", "family"),
    [
        ("NVIDIA H200", 0x10DE, 32, ["subgroups"], [16, 8], "nvidia"),
        ("AMD Radeon Graphics (RADV RENOIR)", 0x1002, 64, ["subgroups"], [], "amd-gcn"),
        ("Custom GPU 0405", 0x1002, 32, ["subgroups"], [], "amd-rdna2"),
        ("AMD Radeon RX 7900 XTX", 0x1002, 32, ["subgroups"], [16], "amd-rdna3"),
        ("AMD Radeon RX 9070", 0x1002, 32, ["subgroups", "bfloat16_matrix"], [16], "amd-rdna4"),
        ("Intel(R) UHD Graphics 620", 0x8086, 8, ["subgroups"], [], "intel-xe-lp"),
        ("Intel(R) Arc(TM) A770 Graphics", 0x8086, 8, ["subgroups"], [], "intel-xe-hpg"),
        ("Intel(R) Arc(TM) B580 Graphics", 0x8086, 16, ["subgroups"], [], "intel-xe2"),
        ("Adreno (TM) 830", 0x5143, 64, [], [], "adreno"),
        ("Immortalis-G720", 0x13B5, 16, [], [], "mali"),
        ("Apple M1 (G13G A0)", 0x10005, 32, [], [], "apple"),
        ("V3D 7.1.7", 0x14E4, 16, [], [], "portable"),
    ],
)
def test_a_device_is_placed_in_its_family(name, vendor_id, min_subgroup_size, features, matrix_columns, family):
    assert identify_family(name, features, matrix_columns, vendor_id, min_subgroup_size) == family


@pytest.mark.parametrize(("profile", "name"), [("nvidia-hopper", "NVIDIA H200"), ("amd-rdna3", "AMD Radeon Graphics")])
def test_a_target_file_from_before_families_gets_its_makers_model(profile, name):
    released = {key: value for key, value in target_to_json(PROFILES[profile]).items() if key != "family"}
    assert target_from_json(released | {"name": name}).model is PROFILES[profile].model


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_survives_json(family):
    target = pu.Target(calibration=FAMILIES[family])
    assert target_from_json(json.loads(json.dumps(target_to_json(target)))) == target


def test_what_a_model_leaves_out_comes_from_its_family():
    given = {"version": 1, "family": "amd-rdna2", "byte_cost": 77, "reserved_registers": 0}
    assert target_from_json({"calibration": given}).model == SLOW_MEMORY


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ({"family": "voodoo"}, "target.family is 'voodoo', but must be one of portable"),
        ({"calibration": 3}, "must be a JSON object with a version"),
        ({"calibration": {"version": 2}}, "has version 2.*Calibrate the device again"),
        ({"calibration": {"version": 1, "family": []}}, "calibration.family"),
        ({"calibration": {"version": 1, "bytecost": 1}}, "unknown key 'bytecost'"),
        ({"calibration": {"version": 1, "byte_cost": float("nan")}}, "byte_cost is nan, but must be a positive number"),
        ({"calibration": {"version": 1, "workgroup_threads": 0}}, "workgroup_threads is 0"),
        ({"calibration": {"version": 1, "scalar_rates": {"overlap": 0}}}, "scalar_rates.overlap is 0"),
    ],
)
def test_a_bad_model_is_refused(target, message):
    with pytest.raises(pu.FormatError, match=message):
        target_from_json(target)


def test_a_stored_calibration_applies_to_its_device_alone(device, monkeypatch, tmp_path):
    monkeypatch.setenv("PUMICE_CACHE_DIR", str(tmp_path))
    path = calibration.store(replace(device.target, calibration=SLOW_MEMORY))
    assert find_target(path).model == SLOW_MEMORY
    assert calibration.with_stored_calibration(PROFILES["intel-arc"]).calibration is None
    with pu.Device(device.info) as reopened:
        assert reopened.target.model == SLOW_MEMORY
        assert records.folder_of(reopened.target) == records.folder_of(device.target)

    path.write_text("{")
    with pytest.warns(UserWarning, match="calibration is ignored"):
        assert calibration.with_stored_calibration(device.target) == device.target
    monkeypatch.setenv("PUMICE_CALIBRATION", "0")
    assert calibration.with_stored_calibration(device.target) == device.target


def test_records_from_a_release_with_other_subgroups_stay_in_use(monkeypatch, tmp_path):
    monkeypatch.setenv("PUMICE_CACHE_DIR", str(tmp_path))
    released = records.folder_of(replace(PROFILES["intel-arc"], subgroup_size=32, family=""))
    assert records.folder_of(PROFILES["intel-arc"]) != released
    released.mkdir(parents=True)
    assert records.folder_of(PROFILES["intel-arc"]) == released


@pytest.mark.parametrize(("name", "size"), [("amd-gcn", 64), ("apple-m1", 32)])
def test_a_row_reduction_uses_subgroups_of_one_fixed_size(name, size):
    (kernel,) = pu.build(catalogue.softmax((12, 197), 100), target=name).kernels
    assert (kernel.subgroup_size, kernel.shared_bytes) == (size, 0)


@pytest.mark.parametrize("name", ["nl_means", "max_filter"])
def test_portable_kernels_are_small(name):
    """PowerVR's driver aborted on these, at 90 and 125 KB."""
    assert max(len(kernel.spirv) for kernel in pu.build(APPS[name].algorithm()).kernels) < 45_000


def test_slow_memory_is_no_reason_to_compute_a_volumes_planes_three_times():
    """Staging them was 3.6 times as slow as storing them on an H200, where a byte was taken to cost only 7.6."""
    target = replace(PROFILES["nvidia-hopper"], calibration=replace(FAMILIES["nvidia"], byte_cost=20.0))
    volume, image = heat.algorithm(), catalogue.stencils((2048, 2048), count=2, reach=2)
    assert '"shared"' not in pu.autoschedule(volume, target=target).to_text(volume)
    assert '"shared"' in pu.autoschedule(image, target=target).to_text(image)
