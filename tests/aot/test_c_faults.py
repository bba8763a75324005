"""Each host allocation and each Vulkan call fails in turn, under AddressSanitizer. See faults.c."""

import re
from pathlib import Path

import numpy as np
import pumice as pu
import pytest
from aot.support import FRAME_EXAMPLE, HERE, RUNTIME, cc, frozen, run, vulkan_include, vulkan_loader

USED = re.findall(r"\bX\((\w+)\)", (RUNTIME / "pumice_internal.h").read_text()) + ["CreateInstance"]


def wrapper(name, header):
    returns, parameters = re.search(rf"typedef (\w+) \(VKAPI_PTR \*PFN_vk{name}\)\((.*?)\);", header).groups()
    names = [re.findall(r"\w+", parameter)[-1] for parameter in parameters.split(",")]
    call, creates = f"real_vk{name}({', '.join(names)})", name.startswith("Create") or name == "AllocateMemory"
    if name == "GetFenceStatus":  # how often it is polled varies, and a sweep must end
        body = f'VkResult result = {call}; return result == VK_SUCCESS && should_fail("vk{name}") ? fault : result;'
    elif name == "GetEventStatus":  # a fence follows any answer but "set", and this one keeps the sweep repeatable
        body = f"(void){call}; return VK_EVENT_RESET;"
    elif name == "QueueSubmit":
        body = f'return should_fail(submitCount ? "vk{name}" : "a fence alone") ? fault : {call};'
    elif name == "CreateComputePipelines":  # a failure may leave some behind
        body = f"""VkResult result = {call}; live_objects += createInfoCount;
            if (!should_fail("vk{name}")) return result;
            wrap_vkDestroyPipeline(device, pPipelines[1], NULL); pPipelines[1] = VK_NULL_HANDLE; return fault;"""
    elif returns == "VkResult":
        garbage = f"memset({names[-1]}, 0xAB, sizeof *{names[-1]});" * creates
        body = f"""if (should_fail("vk{name}")) {{ {garbage} return fault; }}
            VkResult result = {call}; live_objects += {int(creates)} && result >= 0; return result;"""
    elif name.startswith("Destroy") or name == "FreeMemory":
        body = f"live_objects -= {names[-2]} != VK_NULL_HANDLE; {call};"
    else:
        return None
    return f"static PFN_vk{name} real_vk{name};\nstatic {returns} wrap_vk{name}({parameters}) {{ {body} }}\n"


def wrappers():
    header = (vulkan_include() / "vulkan" / "vulkan_core.h").read_text()
    wrapped = {name: text for name in sorted(USED, reverse=True) if (text := wrapper(name, header))}
    cases = "".join(
        f'if (!strcmp(name, "vk{name}")) {{ real_vk{name} = (PFN_vk{name})real;'
        f"return (PFN_vkVoidFunction)wrap_vk{name}; }}\n"
        for name in (*wrapped, "GetDeviceProcAddr")
    )
    finders = "".join(
        f"""static PFN_vkGet{kind}ProcAddr real_vkGet{kind}ProcAddr;
        static PFN_vkVoidFunction wrap_vkGet{kind}ProcAddr(Vk{kind} handle, const char *name) {{
            return substitute(name, real_vkGet{kind}ProcAddr(handle, name)); }}\n"""
        for kind in ("Instance", "Device")
    )
    substitute = "static PFN_vkVoidFunction substitute(const char *name, PFN_vkVoidFunction real)"
    return f"{''.join(wrapped.values())}{substitute};\n{finders}{substitute} {{\n{cases}return real;\n}}\n"


def tally():
    """`add` adds its input to the state, and doubles the sum. `cycle` sums the state's first row, repeated."""
    y, x = pu.vars("y x")
    a, length = pu.Input("a", pu.u32, (2, 2)), pu.Param("length", pu.i32)
    total = pu.State("total", pu.u32, (2, 2), init=np.uint32([[1, 2], [3, 4]]))
    added, doubled = pu.Func("added", updates=total), pu.Func("doubled", (2, 2))
    added[y, x] += a[y, x]
    doubled[y, x] = 2 * added[y, x]
    repeated, summed, r, schedule = pu.Func("repeated"), pu.Func("summed", ()), pu.RVar("r", length), pu.Schedule()
    repeated[x] = total[0, x % 2]
    summed[()] = pu.sum(repeated[r], r)
    schedule[repeated].compute_root().gpu_tile(x, *pu.vars("xo xi"), 64)
    entries = [pu.Pipeline("add", [a], doubled), pu.Pipeline("cycle", [length], summed)]
    return pu.build(pu.Module("tally", entries), schedule={"cycle": schedule})


@pytest.fixture(scope="module")
def faults(tmp_path_factory, device):
    folder = tmp_path_factory.mktemp("faults")
    sources = [path for path in pu.aot.write_c(frozen(), folder, embed_weights=False) if path.suffix == ".c"]
    sources += [pu.aot.write_c(tally(), folder, embed_weights=False)[1], FRAME_EXAMPLE / "engine.c", vulkan_loader()]
    (folder / "wrappers.h").write_text(wrappers())
    sanitizers = "-fsanitize=address,undefined", "-fno-sanitize-recover=all"
    rpath = f"-Wl,-rpath,{Path(vulkan_loader()).parent}"
    cc(
        *sanitizers,
        "-I",
        folder,
        "-I",
        FRAME_EXAMPLE,
        HERE / "faults.c",
        *sources,
        "-ldl",
        rpath,
        "-o",
        folder / "faults",
    )
    return folder / "faults"


def sweep(faults, cache, scenario="pipeline", **environment):
    """Returns what was failed. Drivers leak on their own, so faults.c does the counting."""
    options = "detect_leaks=0:protect_shadow_gap=0"
    return run(faults, cache, scenario, cwd=faults.parent, ASAN_OPTIONS=options, **environment).stdout.split()


def test_every_failure_is_reported_once_leaks_nothing_and_is_recovered_from(faults, c_environment):
    never_cached = faults / "under a file"
    failed = sweep(faults, never_cached, PUMICE_QUIRKS="staged_transfers,slow_fences", VK_INSTANCE_LAYERS="")
    creators = {f"vk{name}" for name in USED if name.startswith(("Create", "Allocate"))} - {"vkCreateQueryPool"}
    assert set(failed) >= {*creators, "allocate", "vkQueueSubmit", "vkMapMemory", "vkGetPipelineCacheData"}


@pytest.mark.parametrize("scenario", ["module", "frame"])
def test_the_calls_of_modules_views_and_frames_recover_too(faults, c_environment, tmp_path, scenario):
    failed = sweep(faults, tmp_path, scenario, PUMICE_QUIRKS="staged_transfers", VK_INSTANCE_LAYERS="")
    expected = {"allocate", "vkAllocateMemory", "vkAllocateDescriptorSets", "vkQueueSubmit"}
    assert set(failed) >= expected | ({"vkCreateImage"} if scenario == "frame" else {"vkCreateComputePipelines"})


@pytest.mark.slow
@pytest.mark.parametrize("scenario", ["pipeline", "module", "frame"])
@pytest.mark.parametrize("quirks", ["", "staged_transfers,serial_prepack"])
def test_failures_under_the_validation_layers_and_with_a_warm_cache(faults, c_environment, tmp_path, quirks, scenario):
    assert "vkGetPipelineCacheData" not in sweep(faults, tmp_path, scenario, PUMICE_QUIRKS=quirks)
