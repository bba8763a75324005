import gc
import weakref

import numpy as np
import pumice as pu
import pytest
from pumice.frontend import memory_pressure
from pumice.runtime import garbage

y, x = pu.vars("y x")


def product_with_constant(side=64):
    a, k = pu.Input("a", pu.f32, (4, side)), pu.RVar("k", side)
    w, out = pu.constant(np.ones((side, side), np.float32)), pu.Func("out", (4, side))
    out[y, x] = pu.sum(a[y, k] * w[k, x], k)
    return out, weakref.ref(w)


@pytest.mark.parametrize("use", [lambda out: None, pu.build, pu.explain, pu.compile])
def test_dropping_a_pipeline_frees_its_constants(device, use):
    out, constant = product_with_constant()
    use(out)
    assert constant() is not None
    del out
    gc.collect()
    assert constant() is None


def test_large_constants_are_freed_without_waiting_for_the_collector(monkeypatch):
    monkeypatch.setattr(memory_pressure, "_LEAST_BYTES", 16 << 20)
    monkeypatch.setattr(memory_pressure, "_threshold", 16 << 20)
    thresholds = gc.get_threshold()
    gc.set_threshold(0)
    try:
        constants = [product_with_constant(512)[1] for _ in range(40)]
    finally:
        gc.set_threshold(*thresholds)
    assert sum(constant() is not None for constant in constants) < 20


def test_what_large_builds_leave_unsearched_does_not_pile_up(monkeypatch):
    monkeypatch.setattr(garbage, "_MANY_OBJECTS", 100)
    monkeypatch.setattr(garbage, "_MOST_UNSEARCHED", 100)
    monkeypatch.setattr(garbage, "_unsearched", 0)
    with garbage.without_cycle_collection():
        constants = [product_with_constant()[1] for _ in range(20)]
    gc.collect(1)
    assert all(constant() for constant in constants)
    with garbage.without_cycle_collection():
        assert not any(constant() for constant in constants)
