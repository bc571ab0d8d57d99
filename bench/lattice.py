"""Draws a trained joiner's lattice: where its paths go, and the cells whose rows forward computed."""

import argparse
from pathlib import Path

import contenders
import gornnt
import torch
import workloads
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from torch import Tensor
from workloads import Batch

BOUNDED, COMPUTED = "#eef0f3", "#f6b26b"


def computed_cells(batch: Batch) -> tuple[Tensor, float]:
    """The (T, U+1) mask of one utterance, and the error bound.

    The public report only counts the cells. Their places are in the state that forward saves for backward,
    which ends in each frame's span of columns and then the labels: see internal/backend/state.go.
    """
    saved: list[Tensor] = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: torch.empty(0)):
        _, report = contenders.fused(batch, return_report=True)()
    (state,) = (t for t in saved if t.dtype == torch.uint8)
    _, frames, columns = batch.workload.lattice
    spans = state.view(torch.int32)[-columns - 2 * frames : -columns].view(frames, 2)
    mask = (spans[:, :1] <= torch.arange(columns)) & (torch.arange(columns) < spans[:, 1:])
    if mask.sum() != report.computed.sum():
        raise SystemExit("the saved state and the report disagree: has the state's layout changed?")
    return mask, report.error_bound.item()


def draw(occupancy: Tensor, computed: Tensor, error_bound: float) -> Figure:
    threshold = 2**-24 / occupancy.shape[1]  # the default skip_threshold
    figure = Figure((9, 4.2), layout="constrained")
    axes = figure.subplots()
    axes.imshow(
        computed.numpy().T, ListedColormap([BOUNDED, COMPUTED]), vmin=0, vmax=1, origin="lower", aspect="auto"
    )
    matters = occupancy.where(occupancy >= threshold, torch.nan)
    image = axes.imshow(
        matters.numpy().T, "Blues", LogNorm(threshold / 100, 1), origin="lower", aspect="auto"
    )
    title = f"{int(computed.sum()):,} of {computed.numel():,} cells computed ({computed.float().mean():.1%})"
    axes.set(
        title=f"{title}; the rest change the cost by at most {error_bound:.1e}",
        xlabel="frame",
        ylabel="label",
    )
    legend = {
        "computed, and above the threshold": "#3f8fc5",
        "computed, and below it": COMPUTED,
        "only bounded": BOUNDED,
    }
    axes.legend(
        handles=[Patch(color=color, label=label) for label, color in legend.items()], loc="upper left"
    )
    figure.colorbar(image, label="occupancy: the probability that a path visits")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trained", type=Path, help="a file of capture.py")
    parser.add_argument("--loss", choices=["regular", "tdt"], default="regular")
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "docs/internals/lattice.png")
    args = parser.parse_args()
    found = workloads.trained_workloads(args.trained, [torch.float32])
    w = next((w for w in found if bool(w.durations) == (args.loss == "tdt")), None)
    if w is None:
        parser.error(f"{args.trained} is of a model with no durations")

    batch = w.cut(1).batch(torch.device("cpu"))
    encoder, predictor, weight, bias = batch.inputs
    arcs = gornnt.joint_posteriors(
        encoder, predictor, weight, bias, *batch.indices,
        activation=w.activation, blank=w.blank, durations=w.durations or None, skip_threshold=0,
    )  # fmt: skip
    draw((arcs.blank + arcs.label)[0], *computed_cells(batch)).savefig(args.out, dpi=110)


if __name__ == "__main__":
    main()
