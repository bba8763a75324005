"""Routing in a mixture of experts: which experts each token goes to, and in which order the work is done."""

from __future__ import annotations

from typing import NamedTuple

import pumice as pu

t, n, slot, group, row = pu.vars("t n slot group row")  # A token, an expert, one of a token's choices, and its place.


class Routing(NamedTuple):
    """The tokens' choices are arranged in groups, each of which multiplies a few rows by one expert's matrices."""

    expert: pu.Func  # [group]
    token: pu.Func  # [group, row]
    place: pu.Func  # [token, slot] gives a group and a row.
    share: pu.Func  # [token, slot] gives that expert's weight in the token's result.


def route(scores: pu.Func, chosen: int, normalizes: bool, group_rows: int) -> Routing:
    """Sends each token to the `chosen` experts with the best `scores[token, expert]`."""
    tokens, experts = scores.shape
    if not 1 <= chosen <= experts:
        raise pu.FormatError(f"The model chooses {chosen} of its {experts} experts, which can't be right.")
    r, k = pu.RVar("r", experts), pu.RVar("k", chosen)
    rank, best, share = pu.Func("rank", scores.shape), pu.Func("best"), pu.Func("share")
    is_ahead = (scores[t, r] > scores[t, n]) | ((scores[t, r] == scores[t, n]) & (r < n))
    rank[t, n] = pu.sum(pu.cast(pu.i32, is_ahead), r)
    choice = pu.Func("choice", (tokens, chosen))
    choice[t, slot] = pu.sum(pu.select(rank[t, r] == slot, r, 0), r)
    best[t, slot] = pu.repeat_edge(scores)[t, choice[t, slot]]
    among, over = (best[t, k], k) if normalizes else (scores[t, r], r)
    share[t, slot] = pu.exp(best[t, slot] - best[t, 0]) / pu.sum(pu.exp(among - best[t, 0]), over)
    return Routing(*(_one_by_one(choice) if group_rows == 1 else _by_expert(choice, rank, group_rows)), share)


def _one_by_one(choice: pu.Func) -> tuple[pu.Func, pu.Func, pu.Func]:
    """Each choice is a group of its own, so only the chosen experts are read."""
    tokens, chosen = choice.shape
    expert, token, place = (
        pu.Func("expert", (tokens * chosen,)),
        pu.Func("token", (tokens * chosen, 1)),
        pu.Func("place"),
    )
    expert[group] = choice[group // chosen, group % chosen]
    token[group, row] = group // chosen
    place[t, slot] = t * chosen + slot, 0
    return expert, token, place


def _by_expert(choice: pu.Func, rank: pu.Func, rows: int) -> tuple[pu.Func, pu.Func, pu.Func]:
    """A counting sort, so that an expert's tokens share its weights. Each expert's last group is padded."""
    (tokens, chosen), experts = choice.shape, rank.shape[1]
    groups = pu.minimum(tokens * chosen, tokens * chosen // rows + experts)
    r, earlier = pu.RVar("r", experts), pu.RVar("earlier", tokens)
    is_chosen, first_group = pu.Func("is_chosen", rank.shape), pu.Func("first_group", (experts,))
    is_chosen[t, n] = pu.cast(pu.i32, rank[t, n] < chosen)
    so_far = pu.scan(is_chosen, 0)  # How many of the tokens up to t chose expert n.
    first_group[n] = pu.sum(pu.select(r < n, (so_far[tokens - 1, r] + rows - 1) // rows, 0), r)

    expert, token, place = pu.Func("expert", (groups,)), pu.Func("token", (groups, rows)), pu.Func("place")
    expert[group] = pu.max_over(pu.select(first_group[r] <= group, r, 0), r)
    own = pu.clamp(expert[group], 0, experts - 1)
    is_earlier = so_far[earlier, own] <= (group - first_group[own]) * rows + row
    token[group, row] = pu.sum(pu.cast(pu.i32, is_earlier), earlier)
    picked = pu.clamp(choice[t, slot], 0, experts - 1)
    place[t, slot] = first_group[picked] + (so_far[t, picked] - 1) // rows, (so_far[t, picked] - 1) % rows
    return expert, token, place
