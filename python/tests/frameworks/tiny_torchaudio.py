"""The tiny random model of docs/frameworks/torchaudio.md, and its batches."""

import copy
import functools

import torch
from compare import run_page
from tools import module

torchaudio = module("torchaudio")


@functools.cache
def page():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return run_page("docs/frameworks/torchaudio.md")


def model(change=lambda rnnt: rnnt):
    return page()["WithLoss"](change(copy.deepcopy(page()["model"])))


def batch(seed):
    torch.manual_seed(seed)
    lengths = torch.tensor([40, 28]).int(), torch.tensor([3, 2]).int()
    return torch.randn(2, 44, 16), lengths[0], torch.randint(29, (2, 3)).int(), lengths[1]


def stock_loss(model, seed):
    features, lengths, targets, target_lengths = batch(seed)
    previous = torch.nn.functional.pad(targets, (1, 0), value=29)
    logits, frames, _, _ = model.model(features, lengths, previous, target_lengths + 1)
    return torchaudio.functional.rnnt_loss(logits, targets, frames.int(), target_lengths)


def fused_loss(model, seed):
    return model(*batch(seed))
