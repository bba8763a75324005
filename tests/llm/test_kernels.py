"""What the autoscheduler makes of a model's layers."""

import numpy as np
import pumice as pu
import pytest
from pumice.apps.llm.attention import attend, attend_early
from pumice.apps.llm.loading import ModelDefinition
from pumice.apps.llm.random_models import random_checkpoint
from pumice.toolkit import BarrierStep

HOPPER = pu.Target.named("nvidia-hopper")


def entry(name, layers=1, activations=None):
    model = ModelDefinition(random_checkpoint("135m", "Q8_0", layers), None, None, HOPPER, activations)
    return model.module[name]


@pytest.mark.parametrize(("name", "waits"), [("decode", 6), ("decode_early", 5)])
def test_how_often_a_layer_waits(name, waits):
    one, two = (pu.build(entry(name, layers), target=HOPPER).steps for layers in (1, 2))
    assert (
        sum(isinstance(step, BarrierStep) for step in two) - sum(isinstance(step, BarrierStep) for step in one) <= waits
    )


@pytest.mark.slow
def test_int8_activations_use_integer_dot_products():
    kernels = pu.build(entry("decode", activations="int8"), target=HOPPER).kernels
    assert sum("integer_dot" in kernel.features for kernel in kernels) >= 6


def test_sampling_is_spread_over_many_workgroups():
    assert "rfactor" in str(pu.autoschedule(entry("sample"), target=HOPPER))


def test_on_a_cpu_a_thread_of_attention_takes_a_whole_row():
    """A thread for each column would compute the row's scores again."""
    queries, cache = pu.Input("queries", pu.f16, (64, 4, 64)), pu.Input("cache", pu.f16, (2, 1024, 64))
    out = attend(queries, cache, cache, pu.Param("start", pu.i32), scale=1, window=None, max_tokens=64, splits=1)
    schedule = str(pu.autoschedule(out, target=pu.Target.named("lavapipe")))
    assert 'acc_state.compute_at(partial.first, thread).store_in("register")' in schedule
    assert "split(i, block, thread, 8)" in schedule


@pytest.mark.slow
def test_early_attention_shares_its_columns_among_workgroups(device):
    inputs = pu.Input("q", pu.f16, (1, 4, 96)), pu.Input("k", pu.f16, (2, 256, 96)), pu.Input("v", pu.f16, (2, 256, 96))
    out = attend_early(*inputs, pu.cast(pu.i32, 200), scale=0.1, window=None)
    pipeline = pu.Pipeline("attention", inputs, out)
    schedule = pu.autoschedule(pipeline, target=HOPPER)
    assert "part, column, 24)" in str(schedule)
    q, k, v = (np.random.default_rng(n).standard_normal(x.shape).astype(np.float16) for n, x in enumerate(inputs))
    weights = np.exp(0.1 * np.einsum("he,hje->hj", np.float64(q[0]), k.repeat(2, 0)[:, :201]))
    expected = np.einsum("hj,hje->he", weights / weights.sum(1, keepdims=True), v.repeat(2, 0)[:, :201])
    found = pu.compile(pipeline, schedule=schedule, device=device)(q, k, v)
    np.testing.assert_allclose(found, expected.reshape(1, -1), atol=1e-3)
