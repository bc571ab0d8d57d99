"""Refuses a lattice that the device cannot hold, before the encoder has spent an hour on it."""

import os

import torch

from .._binding.forms import JOINER, indices_of
from .._binding.steps import state_bytes
from .._joint_batch import JointBatch
from .._options import for_operators
from .files import InputError


def check_fits(sample: JointBatch, frames: int, labels: int) -> None:
    """`sample` is any batch of the model. This counts the whole lattice, as if no anchor will cut it."""
    sides = [torch.empty(1, rows, sample.weight.shape[1], device="meta") for rows in (frames, labels + 1)]
    indices = indices_of(
        torch.empty(1, labels, device="meta"), sample.logit_lengths, sample.target_lengths, {}
    )
    options = for_operators({name: getattr(sample, name) for name in ("durations", "big_blank_durations")})
    needed, total = state_bytes(JOINER, sides, indices, options), _memory(sample.weight.device)
    if needed > total:
        raise InputError(
            f"the recording is too long: its {frames:,} frames and {labels:,} labels need "
            f"{needed / 1e9:.1f} GB, and the device has {total / 1e9:.1f} GB. Cut it and its text into parts"
        )


def _memory(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
