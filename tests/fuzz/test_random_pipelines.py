"""Any pipeline under any schedule gives the interpreter's result or a ScheduleError.

For the long run, PUMICE_FUZZ_CASES sets the count, PUMICE_FUZZ_SEED repeats a run, and PUMICE_DEVICE picks the device
(`swiftshader`, say). A failure is shrunk, and printed as a script that reproduces it.
"""

from collections import Counter

import pumice as pu
import pytest
from fuzz.cases import BUILD, CHECK, PRELUDE, draw_case, script
from fuzz.choices import Choices
from fuzz.long_run import case_count, run_seed
from hypothesis import HealthCheck, Phase, given, note, seed, settings
from hypothesis import strategies as st
from pumice.runtime.format.arguments import CallSignature
from pumice.runtime.format.program import WORK_OPERATIONS, Dispatch, Repeat
from pumice.runtime.vulkan.instance import validation_messages

SHARDS = 2
# Hypothesis favours extremes and variations on earlier draws. One block of bytes keeps the choices evenly spread, and
# still shrinks towards the first option of each.
ENTROPY = st.binary(min_size=1024, max_size=1024)
# A software driver's compiler takes minutes and gigabytes over a kernel much larger than this, or crashes.
LARGEST_ON_A_CPU = 256 << 10
# A schedule may recompute so much that a few threads work for minutes, and a GPU's watchdog ends them.
MOST_OPERATIONS = 1 << 38


def is_too_large(program, arguments, device):
    if device.target.is_cpu and any(len(each.spirv) > LARGEST_ON_A_CPU for each in program.kernels):
        return True
    signature = CallSignature(program)
    values = signature.evaluate(signature.bind((), arguments))

    def work(step):
        if isinstance(step, Repeat):
            return values[step.count] * sum(map(work, step.steps))
        return values[step.work] if isinstance(step, Dispatch) and step.work is not None else 0

    return sum(map(work, program.steps)) * WORK_OPERATIONS > MOST_OPERATIONS


def outcome(case, device):
    namespace = {"device": device}
    try:
        exec(PRELUDE + case + BUILD, namespace)
        if is_too_large(namespace["program"], namespace["arguments"](), device):
            return "too large to run"
        exec(CHECK, namespace)
    except pu.ScheduleError:
        if case.endswith("s = None"):
            raise
        return "refused"
    messages, validation_messages[:] = validation_messages[:], []
    assert not messages
    return "autoscheduled" if case.endswith("s = None") else "legal"


def fuzz(device, count, random_seed, record_property):
    outcomes, unfinished, fatal = {}, set(), []

    def missing():
        return count - sum(each != "too large to run" for each in outcomes.values())

    @settings(
        max_examples=count,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate, Phase.shrink],
        report_multiple_bugs=False,
    )
    @given(ENTROPY)
    def agrees(entropy):
        case = draw_case(Choices.from_bytes(entropy), "float64" in device.target.features)
        note(script(case, device))
        if case not in outcomes and not fatal and (missing() > 0 or unfinished):  # shrinking goes on past the count
            unfinished.add(case)
            try:
                outcomes[case] = outcome(case, device)
            except pu.DeviceError as error:  # a lost device fails every case, so shrinking would find an innocent one
                fatal.append(f"{error}\n\n{script(case, device)}")
            unfinished.remove(case)

    attempt = 0
    while missing() > 0:  # repeated cases don't count
        seed(f"{random_seed}/{attempt}")(agrees)()
        if fatal:
            pytest.fail(fatal[0], pytrace=False)
        attempt += 1
    tally = Counter(outcomes.values())
    share = tally["legal"] / (tally["legal"] + tally["refused"])
    record_property("fuzz", f"{device.name}, seed {random_seed}: {dict(tally)}; {share:.0%} of schedules were legal")
    assert share > 0.5
    assert tally["too large to run"] <= 1 + count // 50


@pytest.mark.parametrize(("driver", "count"), [("device", 100), ("swiftshader", 40)])
def test_seeded_cases(request, driver, count, record_property):
    fuzz(request.getfixturevalue(driver), count, driver, record_property)


@pytest.mark.slow
@pytest.mark.parametrize("shard", range(SHARDS))
def test_many_cases(device, shard, record_property):
    random_seed = run_seed()
    count = -(-case_count(1000) // SHARDS)
    fuzz(device, count, f"{random_seed}/{shard}", record_property)
