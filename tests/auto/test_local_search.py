"""The tuner's search, over made-up choices and times."""

from pumice.autoschedule.choices import Choices
from pumice.runtime.execution.profile import Profile, StepTime
from pumice.tune.local_search import LocalSearch


def decide(overrides):
    """Two kernels with two choices each, and a Func that can be shared only if it is stored."""
    choices = Choices(overrides, subjects={"first": "A", "second": "B"})
    taken = {(s, name): choices.choose(s, name, 1, (2, 4)) for s in "AB" for name in ("rows", "lanes")}
    if choices.choose("f", "stored", False, (True,)):
        choices.choose("f", "shared", False, (True,))
    return choices, taken


def run(seconds):
    search, proposals = LocalSearch(), []
    search.adopt(decide({})[0])
    proposal = {}, False
    while proposal:
        choices, taken = decide(proposal[0])
        proposals.append(proposal)
        if proposal[1]:
            search.note_near_miss(choices)
        else:
            times = {name: seconds(s, taken[s, "rows"], taken[s, "lanes"]) for name, s in choices.subjects.items()}
            search.observe(choices, Profile("", "", tuple(StepTime(name, 0, (), 1, t) for name, t in times.items())))
        proposal = search.propose()
    return search.best, proposals


def test_each_kernel_finds_its_own_best_in_shared_trials():
    best, proposals = run(lambda kernel, rows, lanes: rows + 1 / lanes if kernel == "A" else 1 / rows + lanes)
    assert [best[kernel, name] for kernel in "AB" for name in ("rows", "lanes")] == [1, 4, 4, 1]
    assert sum(not is_end_to_end for _, is_end_to_end in proposals) <= 9


def test_two_changes_that_help_only_together_are_found():
    best, _ = run(lambda kernel, rows, lanes: 1 if (rows, lanes) == (4, 2) else 2 if rows == lanes == 1 else 3)
    assert (best["A", "rows"], best["A", "lanes"]) == (4, 2)


def test_a_narrow_loser_is_tried_with_the_choices_that_it_opens():
    _, proposals = run(lambda kernel, rows, lanes: 1)
    structures = [
        (each["f", "stored"], each.get(("f", "shared"))) for each, is_end_to_end in proposals if is_end_to_end
    ]
    assert structures == [(True, None), (True, True)]
