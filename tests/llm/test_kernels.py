"""What the autoscheduler makes of a model's layers."""

import pumice as pu
from pumice.apps.llm.attention import attend


def test_on_a_cpu_a_thread_of_attention_takes_a_whole_row():
    """A thread for each column would compute the row's scores again."""
    queries, cache = pu.Input("queries", pu.f16, (64, 4, 64)), pu.Input("cache", pu.f16, (2, 1024, 64))
    out = attend(queries, cache, cache, pu.Param("start", pu.i32), scale=1, window=None, max_tokens=64, splits=1)
    schedule = str(pu.autoschedule(out, target=pu.Target.named("lavapipe")))
    assert 'acc_state.compute_at(partial.first, thread).store_in("register")' in schedule
    assert "split(i, block, thread, 8)" in schedule
