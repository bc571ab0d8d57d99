"""Draws the README's chart from run.py's JSON: trained joiners on the left, untrained on the right."""

import argparse
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from tables import Row, load

PANELS = [  # a table, a workload of it, and the title
    ("trained", "parakeet float16", "Trained joiner and loss: parakeet, float16"),
    ("joiner", "libri float16", "Untrained joiner and loss: libri, float16"),
    ("trained", "parakeet-long float16", "Trained, one-minute utterances: parakeet-long, float16"),
    ("joiner", "large float16", "Untrained, long utterances: large, float16"),
    ("trained", "parakeet tdt bfloat16", "Trained, with the TDT loss: parakeet, bfloat16"),
    ("loss", "libri float32", "The loss alone: libri, float32"),
]
# These have no peers, so each workload is a bar: a table, the contender, the title, and the bars' labels.
WORKLOAD_PANELS = [
    (
        "hard",
        "gornnt",
        "One-minute utterances with loose bounds: TDT, bfloat16",
        {f"parakeet-long-{kind} tdt bfloat16": kind for kind in ("noisy", "unsure", "untrained")},
    ),
    (
        "recordings",
        "gornnt",
        "One long recording with a noisy transcript: TDT, bfloat16",
        {
            f"{name}-noisy tdt bfloat16": name.replace("-", " ")
            for name in ("ten-minutes", "hour", "three-hours")
        },
    ),
]
LABELS = {"k2 pruned": "k2 pruned (approximate)"}
LEFT_OUT = {"G", "floor", "forward over every cell", "unfused, gornnt"}  # no rivals


def draw(axes: Axes, rows: list[Row], key: str, unit: str) -> None:
    names = [str(row.get("label", LABELS.get(row["contender"], row["contender"]))) for row in rows]
    values = [row.get(key, 0) for row in rows]
    labels = [f"{v:,.0f} {unit}" if v >= 100 else f"{v:.1f} {unit}" for v in values]
    for i, row in enumerate(rows):
        if "refused" in row:
            labels[i] = row["refused"] if key == "ms" else ""
    colours = ["#0b6fb8" if row["contender"] == "gornnt" else "#b4b9c0" for row in rows]
    axes.bar_label(axes.barh(names, values, color=colours), labels, padding=4)
    axes.set(xlim=(0, 1.6 * max(*values, 1)), xticks=[])
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path)
    parser.add_argument(
        "--out", type=Path, default=Path(__file__).parents[1] / "docs/reference/benchmarks.png"
    )
    args = parser.parse_args()
    results = [r for r in load(args.results) if r["contender"] not in LEFT_OUT and "failed" not in r]
    panels = {
        title: rows
        for table, workload, title in PANELS
        if (rows := [r for r in results if (r["table"], r["workload"]) == (table, workload)])
    }
    for table, contender, title, labels in WORKLOAD_PANELS:
        chosen = [r for r in results if (r["table"], r["contender"]) == (table, contender)]
        if rows := [r | {"label": labels[r["workload"]]} for r in chosen if r["workload"] in labels]:
            panels[title] = rows
    if not panels:
        parser.error("the results have none of: " + "; ".join(workload for _, workload, _ in PANELS))

    lines = (len(panels) + 1) // 2
    figure = Figure((12, 0.4 + 1.9 * lines), layout="constrained")
    figure.suptitle(f"Forward and backward, and peak memory. {results[0]['machine']}", color="#555")
    for part, (title, rows) in zip(
        figure.subfigures(lines, 2, squeeze=False).flat, panels.items(), strict=False
    ):
        rows.sort(key=lambda row: -row.get("ms", float("inf")))
        time, memory = part.subplots(1, 2, sharey=True)
        part.suptitle(title, fontweight="bold")
        draw(time, rows, "ms", "ms")
        draw(memory, rows, "mib", "MiB")
    figure.savefig(args.out, dpi=100)


if __name__ == "__main__":
    main()
