"""The rows of each table, and how one is measured."""

import gc
import inspect
from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cache, partial

import contenders
import gornnt
import torch
import workloads
from contenders import Contender
from measure import Meter
from tables import TABLES, Row
from workloads import Workload

_copy_bandwidth = cache(Meter.copy_bandwidth)
_product_milliseconds = cache(Meter.product_milliseconds)


@dataclass(frozen=True)
class Case:
    table: str
    workload: Workload
    contender: str
    measure: Callable[[], Row]

    def run(self) -> Row:
        """Raises what leaves the process unfit to go on, as an illegal access on a GPU does."""
        gc.collect()
        torch.cuda.empty_cache()
        try:
            with torch.autograd.set_multithreading_enabled(not self.workload.one_thread):
                return self.measure()
        except ModuleNotFoundError as error:
            return {"absent": str(error)}
        except contenders.Refused as error:
            return {"refused": str(error)}
        except torch.OutOfMemoryError:
            return {"refused": "out of memory"}


def _time(meter: Meter, w: Workload, contender: Contender, profile: bool) -> Row:
    batch = w.batch(meter.device)
    forward, parameters = contender(batch), batch.inputs + batch.auxiliary

    last: dict[str, torch.Tensor] = {}

    def step() -> None:
        cost = forward()
        last["cost"] = cost.detach()
        if cost.requires_grad:
            torch.autograd.grad(cost, parameters)

    row: Row = {"ms": meter.milliseconds(step), "mib": meter.mebibytes(step)}
    row["cost"] = last["cost"].item()  # shows that the exact contenders compute the same loss
    if profile and meter.device.type == "cuda" and row["ms"] < 1000:
        row["kernels"] = meter.kernels(step)
    # Release 0.1.0, which can be measured for comparison, has no report.
    if (
        contender is contenders.fused
        and "return_report" in inspect.signature(gornnt.joint_rnnt_loss).parameters
    ):
        _, report = contenders.fused(batch, return_report=True)()
        row["computed"] = (report.computed.sum() / report.cells.sum()).item()
        row["error_bound"] = report.error_bound.max().item()
    return row


def _time_in_place(meter: Meter, w: Workload) -> Row:
    """A step destroys the logits. So each begins by restoring them, and that time is taken off."""
    batch = w.batch(meter.device)
    logits, original = batch.inputs[0], batch.inputs[0].detach().clone()
    restore = partial(logits.detach().copy_, original)

    def step() -> torch.Tensor:
        restore()
        cost = gornnt.rnnt_loss(logits, *batch.indices, blank=w.blank, inplace=True)
        torch.autograd.grad(cost, logits)
        return cost

    milliseconds = meter.milliseconds(step) - meter.milliseconds(restore)
    return {"ms": milliseconds, "mib": meter.mebibytes(step), "cost": step().item()}


def _time_in_graph(meter: Meter, w: Workload) -> Row:
    batch, graph = w.batch(meter.device), torch.cuda.CUDAGraph()
    forward = contenders.fused(batch)
    torch.autograd.grad(forward(), batch.inputs)  # loads the kernels and the BLAS
    with torch.cuda.graph(graph):
        cost = forward()
        torch.autograd.grad(cost, batch.inputs)
    return {"ms": meter.milliseconds(graph.replay), "cost": cost.item()}


def _gradient_error(device: torch.device, w: Workload, contender: Contender) -> Row:
    batch = w.batch(device)
    (got,) = torch.autograd.grad(contender(batch)(), batch.inputs)
    exact = batch.inputs[0].detach().cpu().double().requires_grad_()
    targets, frames, labels = (t.cpu() for t in batch.indices)
    (want,) = torch.autograd.grad(gornnt.rnnt_loss(exact, targets, frames, labels, blank=0), exact)
    return {"gradient_error": ((got.cpu() - want).norm() / want.norm()).item()}


def _floor(meter: Meter, w: Workload) -> Row:
    return {"ms": w.floor_bytes / _copy_bandwidth(meter), "copy_gb_per_s": _copy_bandwidth(meter) / 1e6}


def _g(meter: Meter, w: Workload) -> Row:
    return {"ms": _product_milliseconds(meter, w.valid_cells, w.hidden, w.vocab)}


def _control(meter: Meter) -> Row:
    return {"ms": meter.milliseconds(contenders.control(meter.device))}


def _workloads(table: str, on_gpu: bool, args: Namespace) -> list[Workload]:
    libri = workloads.standard_lengths("libri", min(args.batch or 30, 30), args.shapes)
    dtypes = [torch.float16, torch.bfloat16] if on_gpu else [torch.float32]
    losses, joiners = (
        workloads.loss_workloads(libri),
        workloads.joiner_workloads(libri, dtypes, args.activation),
    )
    match table:
        case "loss":
            return losses
        case "variants":
            return [Workload("libri", libri, 500, dtype) for dtype in (torch.float32, torch.bfloat16)]
        case "layouts":
            return [
                Workload("libri", libri, 500, dtype, layout=layout, peers=False)
                for dtype in (torch.float32, torch.bfloat16)
                for layout in ("", "packed", "sliced")
            ]
        case "pruned":
            return [w for w in joiners if w.peers and w.name != "small" and (on_gpu or w.name == "libri")]
        case "joiner":
            return [w for w in joiners if on_gpu or w.name == "libri"]
        case "trained":
            return workloads.trained_workloads(args.trained, dtypes)
        case "hard":
            return workloads.hard_workloads(args.trained, dtypes[-1])
        case "recordings":
            return workloads.recording_workloads(args.trained, dtypes[-1], on_gpu)
        case "host":
            small = [losses[-1], joiners[0], replace(joiners[0], dropout=0.1, peers=False)]
            return small + [replace(w, one_thread=True, peers=False) for w in small if not args.one_thread]
        case _:
            return [
                Workload("433, 101, 500", [(433, 101)], 500),
                Workload("1500, 300, 52", [(1500, 300)], 52),
            ]


def _rows(table: str, meter: Meter, w: Workload, profile: bool) -> Iterator[tuple[str, Callable[[], Row]]]:
    """The table's unit, then each contender."""
    if table == "variants":
        for name, (contender, extra) in contenders.VARIANTS.items():
            yield name, partial(_time, meter, replace(w, vocab=w.vocab + extra), contender, profile)
        return
    if table == "pruned":
        for name, contender in contenders.RECIPES.items():
            yield name, partial(_time, meter, w, contender, profile)
        return
    if table == "recordings":
        yield "gornnt, alignment", partial(_time, meter, w, contenders.aligned, profile)
    if unit := TABLES[table].unit:
        units = {
            "floor": partial(_floor, meter, w),
            "G": partial(_g, meter, w),
            "control": partial(_control, meter),
        }
        yield unit, units[unit]
    for name, contender in contenders.of(w, meter.device.type == "cuda").items():
        if table == "error":
            yield name, partial(_gradient_error, meter.device, w, contender)
        elif table != "host" or name in ("gornnt", "Apex", "torchaudio"):
            yield name, partial(_time, meter, w, contender, profile)
    if table == "host" and w.hidden and not w.one_thread and meter.device.type == "cuda":
        yield "gornnt, in a graph", partial(_time_in_graph, meter, w)
    if table == "layouts" and not w.layout:
        yield "gornnt, in place", partial(_time_in_place, meter, w)


def plan(args: Namespace) -> tuple[str, list[Case]]:
    """The machine's description, and the cases that the arguments choose."""
    device = torch.device(args.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.set_device(device.index or 0)
    hardware = torch.cuda.get_device_name() if on_gpu else f"CPU, {torch.get_num_threads()} threads"

    cases = []
    for table in args.tables:
        for w in _workloads(table, on_gpu, args):
            w = replace(
                w.cut(args.batch or (None if on_gpu else 4)), one_thread=w.one_thread or args.one_thread
            )
            cases += [Case(table, w, *row) for row in _rows(table, Meter(device), w, args.profile)]

    cases = _choose(cases, args.only, "workload", lambda c: [c.workload.name, c.workload.title])
    chosen = _choose(cases, args.contenders, "contender", lambda c: [c.contender])
    if not args.peers:
        chosen = [c for c in chosen if c.contender.startswith("gornnt") or c.table == "variants"]
    # A workload keeps its unit as long as it keeps a contender.
    kept, groups = set(map(id, chosen)), {(c.table, c.workload.title) for c in chosen}
    return f"{hardware}; PyTorch {torch.__version__}", [
        c
        for c in cases
        if id(c) in kept or (c.contender == TABLES[c.table].unit and (c.table, c.workload.title) in groups)
    ]


def _choose(
    cases: list[Case], patterns: list[str], kind: str, names: Callable[[Case], list[str]]
) -> list[Case]:
    def matches(case: Case, pattern: str) -> bool:
        return any(fnmatchcase(name.lower(), pattern.lower()) for name in names(case))

    for pattern in patterns:
        if not any(matches(case, pattern) for case in cases):
            known = "; ".join(dict.fromkeys(names(case)[-1] for case in cases))
            raise SystemExit(f"no {kind} matches {pattern!r}. There are: {known}")
    return [case for case in cases if not patterns or any(matches(case, p) for p in patterns)]
