"""Trains a small transducer on CMU's AN4 corpus, on one device or under torchrun."""

import argparse
import os
import resource
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import corpus
import numpy
import report
import torch
import torch.distributed as distributed
from model import K2_MODULES, WIDTH, Transducer, load_teacher, save
from tqdm import tqdm


def ignore_hang_ups(worker: int) -> None:
    """Ctrl-C can cut off the thread with which a worker hands over a batch, and Python would print that."""
    show = sys.excepthook
    sys.excepthook = lambda kind, *rest: issubclass(kind, ConnectionError | EOFError) or show(kind, *rest)


def train(
    model: Transducer,
    teacher: Transducer | None,
    batches: corpus.TrainingBatches,
    steps: int,
    device: torch.device,
) -> dict[str, object]:
    parallel = distributed.is_initialized()
    network = torch.nn.parallel.DistributedDataParallel(model) if parallel else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3, weight_decay=0.1, fused=True)
    warm_up = steps // 10 + 1
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / warm_up, 1 - step / steps)
    )
    loader = torch.utils.data.DataLoader(
        batches,
        batch_size=None,
        sampler=range(steps),
        num_workers=2,
        multiprocessing_context="fork",
        worker_init_fn=ignore_hang_ups,
    )
    losses, shares, clock = [], [], [time.perf_counter()]
    with tqdm(total=steps, unit="step", disable=batches.rank > 0) as progress:
        for batch in loader:
            with torch.autocast("cuda", torch.bfloat16, enabled=device.type == "cuda"):
                batch = corpus.Batch(*(t.to(device) for t in batch))
                cost = network(batch, None if teacher is None else teacher.joint_batch(batch))
            cost.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 5.0)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()

            cost = cost.detach()
            if parallel:
                distributed.all_reduce(cost.div_(distributed.get_world_size()))
            losses.append(cost.item())
            clock.append(time.perf_counter())
            status = f"cost {losses[-1]:.2f}"
            if model.report:
                shares.append((model.report.computed.sum() / model.report.cells.sum()).item())
                status += f", {shares[-1]:.0%} of cells computed"
            progress.set_postfix_str(status, refresh=False)
            progress.update()

    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peak = torch.cuda.max_memory_allocated() if device.type == "cuda" else resident
    return {
        "step_ms": 1000 * numpy.median(numpy.diff(clock)),
        "peak_memory_mib": peak / 2**20,
        "losses": losses,
        "computed_shares": shares,
    }


def arguments() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("data", metavar="DATA", type=Path, help="the corpus: a folder or a tar archive")
    add("--steps", metavar="N", type=int, default=2000, help="default: %(default)s")
    add("--out", metavar="DIR", type=Path, default="an4-out", help="default: %(default)s")
    losses = ["fused", "plain", "torchaudio", "tdt", *K2_MODULES]
    add("--loss", choices=losses, default="fused", help="default: fused")
    add("--seed", metavar="N", type=int, default=0, help="of the weights, the batches and dropout")
    add("--width", metavar="N", type=int, default=WIDTH, help="of the model's layers (default: %(default)s)")
    add("--consistency", metavar="WEIGHT", type=float, help="train on two views, and add their divergence")
    add("--teacher", metavar="FILE", type=Path, help="distil this model.pt of an earlier run")
    return parser


def main() -> None:
    parser = arguments()
    args = parser.parse_args()
    for name, least in ("steps", 1), ("width", 1), ("seed", 0), ("consistency", 0):
        if not least <= (least if getattr(args, name) is None else getattr(args, name)) < 2**31:
            parser.error(f"--{name} must be at least {least}, and less than 2^31")
    if args.loss != "fused" and (args.teacher or args.consistency is not None):
        parser.error("--consistency and --teacher need --loss fused")
    if args.loss == "fast-rnnt" and not find_spec("fast_rnnt"):
        parser.error("--loss fast-rnnt needs the package fast_rnnt; --loss pruned is the same recipe")
    if args.teacher and args.teacher.resolve() == (args.out / "model.pt").resolve():
        parser.error(f"the student would be saved over {args.teacher}: choose another --out")
    try:
        training_set, test_set = corpus.load(args.data)
        vocabulary = ["<blank>", "<unknown>", *sorted({word for u in training_set for word in u.words})]
        teacher = load_teacher(args.teacher, vocabulary) if args.teacher else None
        args.out.mkdir(parents=True, exist_ok=True)
    except (corpus.CorpusError, OSError, ValueError) as error:
        parser.error(str(error))

    rank, device = int(os.environ.get("RANK", 0)), torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if distributed.is_torchelastic_launched():
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")

    torch.manual_seed(args.seed)
    model = Transducer(len(vocabulary), args.loss, args.width, args.consistency or 0.0).to(device)
    torch.manual_seed(1000 * args.seed + 1 + rank)  # for dropout
    views = 1 if args.consistency is None else 2
    batches = corpus.TrainingBatches(training_set, vocabulary, rank, args.seed, views)
    metrics = train(model, None if teacher is None else teacher.to(device), batches, args.steps, device)
    if distributed.is_initialized():
        distributed.destroy_process_group()
    if rank == 0:
        save(model, vocabulary, args.out / "model.pt")
        report.write(args.out, model, test_set, vocabulary, metrics)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        sys.exit(130)
