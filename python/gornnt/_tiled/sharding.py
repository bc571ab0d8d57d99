"""Joiners whose parameters are sharded. Each call of one is a collective, which every rank must make."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch.nn import Module


def _is(module: Module, class_name: str) -> bool:
    """Goes by name, since importing FSDP takes a second."""
    return any(kind.__name__ == class_name for kind in type(module).__mro__)


def is_fsdp1(module: Module) -> bool:
    return _is(module, "FullyShardedDataParallel")


def is_unit(module: Module) -> bool:
    """Whether fully_shard gathers parameters around this module's forward."""
    return _is(module, "FSDPModule")


def forbids_tiles(modules: Sequence[Module]) -> str | None:
    """Names the kind of sharding, if it is one whose backward cannot follow a call for each tile."""
    for module in modules:
        if is_fsdp1(module):
            return "FullyShardedDataParallel"
        if any(hasattr(parameter, "ds_id") for parameter in module.parameters(recurse=False)):
            return "DeepSpeed's ZeRO-3"
    return None


def process_groups(modules: Sequence[Module]) -> list[Any]:
    """The groups over which fully_shard has made one of these modules a unit of its own."""
    for module in modules:
        if is_unit(module):
            cast(Any, module).reshard()
            for parameter in module.parameters():
                if hasattr(parameter, "device_mesh"):
                    mesh = parameter.device_mesh
                    return [mesh.get_group(dimension) for dimension in range(mesh.ndim)]
    return []


def max_over_ranks(count: int, groups: list[Any], device: torch.device) -> int:
    for group in groups:
        counts = torch.tensor(count, device=device)
        torch.distributed.all_reduce(counts, torch.distributed.ReduceOp.MAX, group)
        count = int(counts)
    return count
