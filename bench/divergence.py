"""Times joint_kl_loss, forward plus backward, beside plain PyTorch and NeMo's consistency loss.

The teacher is the trained joiner of the parakeet workload, and the student a copy whose output layer is
scaled by 0.8. Every row takes the summed costs over the summed weights, so their costs can be compared.
"""

import argparse
import gc
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import gornnt
import torch
from contenders import stored_logits
from measure import Meter
from torch import Tensor
from workloads import Batch, Workload, trained_workloads

Step = Callable[[], Tensor]  # computes the gradients, and returns the cost
Contender = Callable[[Batch, Batch], Step]  # takes the student and the teacher


def joint_batch(b: Batch) -> gornnt.JointBatch:
    w, (encoder, predictor, weight, bias) = b.workload, b.inputs
    options: dict[str, Any] = {"activation": w.activation, "blank": w.blank, "durations": w.durations or None}
    return gornnt.JointBatch(encoder, predictor, weight, bias, *b.indices, **options)


def fused(student: Batch, teacher: Batch, weights: str, symmetric: bool = False) -> Step:
    batches = joint_batch(student), joint_batch(teacher)

    def step() -> Tensor:
        cost = gornnt.joint_kl_loss(*batches, weights=weights, symmetric=symmetric, reduction="mean_cell")
        torch.autograd.grad(cost, student.inputs + teacher.inputs * symmetric)
        return cost

    return step


def plain(student: Batch, teacher: Batch, weights: str, size: int | None = None) -> Step:
    """Stored logits and a float32 softmax, on sub-batches of `size` that are cut to their own lengths."""
    w = teacher.workload
    size = size or len(w.lengths)
    heads = [n for n in (w.vocab - len(w.durations), len(w.durations)) if n]

    def part(first: int) -> tuple[Tensor, Tensor]:
        rows = slice(first, first + size)
        t, u = map(max, zip(*w.lengths[rows], strict=True))
        targets, frames, labels = (index[rows] for index in teacher.indices)

        def logits(b: Batch) -> Tensor:
            return stored_logits(b, b.inputs[0][rows, :t, None], b.inputs[1][rows, None, : u + 1])

        with torch.no_grad():
            taught = logits(teacher)
            if weights == "occupancy":
                arcs = gornnt.posteriors(taught, targets, frames, labels, w.blank, durations=w.durations)
                cells = arcs.blank + arcs.label
            else:
                frame, column = (torch.arange(n, device=frames.device) for n in (t, u + 1))
                cells = (frame[:, None] < frames[:, None, None]) & (column <= labels[:, None, None])
        cost = taught.new_zeros((), dtype=torch.float32)
        for p, q in zip(*(torch.split(z, heads, -1) for z in (taught, logits(student))), strict=True):
            p, q = (z.log_softmax(-1, dtype=torch.float32) for z in (p, q))
            divergences = torch.nn.functional.kl_div(q, p, reduction="none", log_target=True).sum(-1)
            cost = cost + (cells * divergences).sum()
        torch.autograd.backward(cost)
        return cost.detach(), cells.sum()

    def step() -> Tensor:
        costs, cells = zip(*map(part, range(0, len(w.lengths), size)), strict=True)
        for t in student.inputs:
            t.grad = None
        return torch.stack(costs).sum() / torch.stack(cells).sum()

    return step


def nemo(student: Batch, teacher: Batch) -> Step:
    """turbo_transducer's consistency loss, which takes stored logits."""
    module = import_module("nemo.collections.asr.parts.turbo_transducer.rnnt_consistency")
    loss: Callable[..., Tensor] = module.ConsistencyRNNTLoss(symmetrical=False, reduction="mean_volume")

    def logits(b: Batch) -> Tensor:
        return stored_logits(b, b.inputs[0][:, :, None], b.inputs[1][:, None])

    def step() -> Tensor:
        with torch.no_grad():
            taught = logits(teacher)
        cost = loss(taught, logits(student), teacher.frames, teacher.labels)
        torch.autograd.grad(cost, student.inputs)
        return cost

    return step


def contenders(w: Workload, weights: str, peers: bool) -> Iterator[tuple[str, Contender]]:
    yield "gornnt", partial(fused, weights=weights)
    yield "gornnt, symmetric", partial(fused, weights=weights, symmetric=True)
    if peers:
        yield "PyTorch", partial(plain, weights=weights)
        yield "PyTorch, 4 utterances at a time", partial(plain, weights=weights, size=4)
        if weights == "uniform" and not w.durations:
            yield "NeMo", nemo


def measured(meter: Meter, w: Workload, contender: Contender, unit: float, profile: bool) -> str:
    """The figures of one row. With `profile`, each kernel's follow on lines of their own."""
    gc.collect()
    torch.cuda.empty_cache()
    teacher = w.batch(meter.device)
    scaled = ((scale * t).detach() for scale, t in zip((1, 1, 0.8, 0.8), teacher.inputs, strict=True))
    try:
        step = contender(replace(teacher, inputs=[t.requires_grad_() for t in scaled]), teacher)
        ms, mib, cost = meter.milliseconds(step), meter.mebibytes(step), step().item()
    except ModuleNotFoundError:
        return "not installed | | | |"
    except torch.OutOfMemoryError:
        return "out of memory | | | |"
    kernels = meter.kernels(step)[:12] if profile else []
    return f"{ms:.2f} | {ms / unit:.2f} | {mib:,.0f} | {cost:.5g} |" + "".join(
        f"\n    {time:.3f} ms in {launches:.0f} launches of {name[:60]}" for name, time, launches in kernels
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trained", type=Path, help="a file of capture.py")
    parser.add_argument("--batch", type=int, help="utterances to keep (default: all, or 4 on a CPU)")
    parser.add_argument("--no-peers", dest="peers", action="store_false")
    parser.add_argument("--profile", action="store_true", help="also give the time of gornnt's GPU kernels")
    args = parser.parse_args()
    if args.batch is not None and args.batch < 1:
        parser.error("--batch must be at least 1")
    on_gpu = torch.cuda.is_available()
    meter = Meter(torch.device("cuda" if on_gpu else "cpu"))
    print(f"{torch.cuda.get_device_name() if on_gpu else 'CPU'}; PyTorch {torch.__version__}\n")
    print("| workload | weights | contender | ms | x G | MiB | cost |\n" + "|---" * 7 + "|")
    for w in trained_workloads([args.trained], [torch.bfloat16 if on_gpu else torch.float32]):
        if w.name != "parakeet" or w.dropout:
            continue
        w = w.cut(args.batch or (None if on_gpu else 4))
        unit = meter.product_milliseconds(w.valid_cells, w.hidden, w.vocab)
        print(f"| {w.title} | | G | {unit:.2f} | 1.00 | | |")
        for weights in "occupancy", "uniform":
            for name, contender in contenders(w, weights, args.peers):
                figures = measured(meter, w, contender, unit, args.profile and on_gpu and name == "gornnt")
                print(f"| {w.title} | {weights} | {name} | {figures}", flush=True)


if __name__ == "__main__":
    main()
