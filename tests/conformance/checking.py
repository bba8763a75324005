"""Runs an entry's samples through `nn.compile`, many to a model, since each export and each load has a fixed cost."""

import warnings
from dataclasses import dataclass, field

import pumice as pu
import torch
from pumice.apps import nn

from .judging import disagreement
from .samples import samples

SAMPLES_PER_MODEL = 32


@dataclass
class Outcome:
    samples: int = 0
    kernels: int = 0
    refusals: list = field(default_factory=list)
    faults: list = field(default_factory=list)  # wrong results, and errors that are no clear refusal

    @property
    def status(self):
        if self.faults or self.refusals:
            return "wrong" if self.faults else "refused"
        # Without a kernel, the results were constants or the very arguments, which shows nothing about Vulkan.
        return "passed" if self.kernels else "folded" if self.samples else "absent"


class _Together(torch.nn.Module):
    def __init__(self, batch):
        super().__init__()
        self.batch = batch

    def forward(self, arguments):
        return [sample(tensors) for sample, tensors in zip(self.batch, arguments)]


def check(name, dtype, limit=None, run=nn.compile):
    chosen = samples(name, dtype, limit)
    outcome = Outcome(len(chosen))
    with warnings.catch_warnings(action="ignore"):
        for is_random in (False, True):
            alike = [sample for sample in chosen if sample.is_random == is_random]
            for start in range(0, len(alike), SAMPLES_PER_MODEL):
                _check_together(alike[start : start + SAMPLES_PER_MODEL], run, outcome)
    outcome.refusals = sorted(set(outcome.refusals))
    return outcome


def _export_is_at_fault(batch):
    exported = torch.export.export(_Together(batch), ([sample.fresh() for sample in batch],), strict=False)
    try:
        exported.module()([sample.fresh() for sample in batch])
    except RuntimeError:
        return True
    return False


def _check_together(batch, run, outcome):
    """Fallbacks are allowed, so that one refused sample doesn't hide the results of the others."""
    arguments = [sample.fresh() for sample in batch]
    try:
        model = run(_Together(batch), ([sample.fresh() for sample in batch],))
        results = model(arguments)
    except Exception as problem:
        if len(batch) > 1:
            for sample in batch:
                _check_together([sample], run, outcome)
        elif isinstance(problem, pu.UnsupportedError):
            outcome.refusals.append(str(problem).partition("\n")[0][:100])
        elif _export_is_at_fault(batch):
            outcome.refusals.append("its exported graph fails in PyTorch too")
        else:
            outcome.faults.append(f"{batch[0]}: {type(problem).__name__}: {problem!s:.300}")
        return
    outcome.refusals += model.fallbacks
    outcome.kernels += sum(len(program.kernels) for program in model.programs) if model.device else 1
    is_seeded = any(each.name == "seed_of_call" for program in model.programs for each in program.inputs)
    if batch[0].is_random and model.device and not model.fallbacks and not is_seeded:
        outcome.faults.append(f"{batch[0]}: it is random, but was neither refused nor given a seed")
    for sample, found, tensors in zip(batch, results, arguments):
        if difference := disagreement(sample, [*found, *tensors]):
            outcome.faults.append(f"{sample}: {difference}")
