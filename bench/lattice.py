"""Draws a trained joiner's lattice: where its paths go, and the cells whose rows forward computed."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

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


def draw(lattices: dict[str, tuple[Tensor, Tensor, float]]) -> Figure:
    """Each lattice has a name, its occupancy, the mask of its computed cells, and the error bound."""
    figure = Figure((1.2 + 5.4 * len(lattices), 4), layout="constrained")
    panels = figure.subplots(1, len(lattices), squeeze=False)[0]
    for axes, (name, (occupancy, computed, error_bound)) in zip(panels, lattices.items(), strict=True):
        threshold = 2**-24 / occupancy.shape[1]  # the default skip_threshold
        colours, matters = (
            ListedColormap([BOUNDED, COMPUTED]),
            occupancy.where(occupancy >= threshold, torch.nan),
        )
        axes.imshow(computed.numpy().T, colours, vmin=0, vmax=1, origin="lower", aspect="auto")
        image = axes.imshow(
            matters.numpy().T, "Blues", LogNorm(threshold / 100, 1), origin="lower", aspect="auto"
        )
        title = f"{name}: {computed.float().mean():.1%} of the cells computed"
        axes.set(
            title=f"{title}\nThe rest change the cost by at most {error_bound:.1e}",
            xlabel="frame",
            ylabel="label",
        )
    legend = {
        "computed, and above the threshold": "#3f8fc5",
        "computed, and below it": COMPUTED,
        "only bounded": BOUNDED,
    }
    panels[0].legend(
        handles=[Patch(color=color, label=label) for label, color in legend.items()], loc="upper left"
    )
    figure.colorbar(image, label="occupancy: the probability that a path visits")
    return figure


def lattice_of(w: workloads.Workload) -> tuple[Tensor, Tensor, float]:
    batch = w.cut(1).batch(torch.device("cpu"))
    posteriors: Callable[..., Any] = gornnt.joint_posteriors
    options = {"activation": w.activation, "blank": w.blank, "durations": w.durations or None}
    arcs = posteriors(*batch.inputs, *batch.indices, **options, skip_threshold=0)
    return (arcs.blank + arcs.label)[0], *computed_cells(batch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trained", type=Path, nargs="+", help="files of capture.py")
    parser.add_argument("--loss", choices=["regular", "tdt"], default="regular")
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "docs/internals/lattice.png")
    args = parser.parse_args()
    found = workloads.trained_workloads(args.trained, [torch.float32]) + workloads.hard_workloads(
        args.trained, torch.float32
    )
    lattices = {}
    for title, name in ("Clean", "parakeet"), ("Noisy", "parakeet-noisy"):
        if chosen := [w for w in found if w.name == name and bool(w.durations) == (args.loss == "tdt")]:
            lattices[title + " transcript"] = lattice_of(chosen[0])
    if not lattices:
        parser.error("the model has no durations")
    draw(lattices).savefig(args.out, dpi=100)


if __name__ == "__main__":
    main()
