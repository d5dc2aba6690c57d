"""Draft models for the small random ones, and workers that draft whether or not it pays."""

import shutil
from dataclasses import replace

import torch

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


def always_draft(worker, rows=None):
    scheduler = worker.loaded.batched.scheduler
    speculator = scheduler.speculator
    speculator.drafter.cost = 0
    scheduler.speculator = replace(speculator, costs=StepCosts(0.001, 0), max_rows=rows or speculator.max_rows)


def assert_some_accepted_and_some_not(worker):
    load = worker.load()
    assert 0 < load.accepted_tokens < load.drafted_tokens
