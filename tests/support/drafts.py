"""Draft models for the small random ones, and workers that draft whether or not it pays."""

import shutil
from dataclasses import replace

import torch

from deployments.engine.speculation.ngrams import NgramDrafter
from deployments.engine.speculation.speculator import StepCosts
from tests.support.architectures import write_text_model
from tests.support.oracle import reference_model


def write_draft(family, source, folder):
    """The same model with a little noise, so that it guesses some tokens and misses others."""
    model = reference_model(family, source)
    torch.manual_seed(0)
    with torch.no_grad():
        for weight in model.parameters():
            weight.mul_(1 + 0.02 * torch.randn_like(weight))
    shutil.copytree(source, folder)
    model.save_pretrained(folder)
    return {"draft": str(folder)}


def write_pair(name, folder):
    """Writes `model` and `draft` there. Returns their family, and the setting that names the draft."""
    if (family := write_text_model(name, folder / "model")) == "seq2seq":
        model = reference_model(family, folder / "model")
        model.shared.weight.data *= 0.1  # or it would repeat its start token for ever, which any draft guesses
        model.save_pretrained(folder / "model")
    return family, write_draft(family, folder / "model", folder / "draft")


class ScriptedDrafter(NgramDrafter):
    """Guesses that the reply will be these tokens."""

    def __init__(self, reply):
        super().__init__()
        self._reply = reply

    def chances(self, sequence, count):
        return [1.0] * count

    def guess(self, counts):
        return {each: self._reply[each.num_generated :][:count] for each, count in counts.items()}


def always_draft(worker, rows=None, drafter=None):
    scheduler = (worker.loaded.batched or worker.loaded.engine).scheduler
    speculator = replace(scheduler.speculator, drafter=drafter or scheduler.speculator.drafter)
    speculator.drafter.cost = 0
    scheduler.speculator = replace(speculator, costs=StepCosts(0.001, 0), max_rows=rows or speculator.max_rows)


def assert_some_accepted_and_some_not(worker):
    load = worker.load()
    assert 0 < load.accepted_tokens < load.drafted_tokens
