"""The benchmark's scripts, run as docs/reference/benchmarks.md says, on tiny inputs."""

import json
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from batches import ROOT
from test_docs import command
from test_docs import shell as run

sys.path.append(str(ROOT / "bench"))
import lattice  # noqa: E402
import workloads  # noqa: E402


@pytest.fixture
def folder(tmp_path):
    """Has the page's input files. The trained one holds two recordings of 9 and 7 frames."""
    (tmp_path / "bench").symlink_to(ROOT / "bench")
    (tmp_path / "shapes.csv").write_text("frames,labels\n20,5\n12,3\n")
    sizes = {"encoder_out": (2, 9, 8), "predictor_out": (2, 4, 8), "weight": (14, 8), "bias": (14,)}
    tensors = {name: torch.randn(shape) for name, shape in sizes.items()}
    tensors["encoder_out_augmented"] = tensors["encoder_out"] / 2
    indices = {"targets": [[1, 2, 3], [4, 5, 0]], "logit_lengths": [9, 7], "target_lengths": [3, 2]}
    tensors |= {name: torch.tensor(value) for name, value in indices.items()}
    options = {"activation": "relu", "blank": 10, "durations": [0, 1, 2]}
    safetensors.torch.save_file(tensors, tmp_path / "trained.safetensors", {"options": json.dumps(options)})
    return tmp_path


def test_a_long_trained_utterance_joins_five_recordings(folder):
    path = folder / "trained.safetensors"
    file = safetensors.torch.load_file(path)
    by_title = {w.title: w for w in workloads.trained_workloads([path], [torch.float32])}
    assert by_title["parakeet tdt float32"].lengths == [(9, 3), (7, 2)] * 16
    batch = by_title["parakeet-long float32"].batch(torch.device("cpu"))
    encoder, predictor, weight, _ = batch.inputs
    assert batch.frames.tolist() == [41, 39] * 8
    assert batch.targets[1].tolist() == [4, 5, 1, 2, 3, 4, 5, 1, 2, 3, 4, 5, 0]
    assert encoder[1, 7:16].equal(file["encoder_out_augmented"][0])
    assert predictor[1, 2:5].equal(file["predictor_out"][0, :3])
    assert predictor[1, 10:13].equal(file["predictor_out"][1, :3])
    assert weight.equal(file["weight"][:11])


def test_the_lattice_picture_has_the_cells_that_matter(tmp_path):
    """A made-up model that says each label at its own frame, and blanks elsewhere."""
    frames, labels, vocab = 40, 19, 128
    t, u = torch.arange(frames), torch.arange(labels + 1)
    weight, bias = torch.zeros(vocab, 2), torch.full((vocab,), -20.0)
    weight[1, 0], bias[:2] = 1, 0
    encoder, predictor = (torch.stack([x, 0 * x], 1).float() for x in (6 * t - 3, -12 * u - 6))
    trained = workloads.Trained([(encoder, predictor, torch.ones(labels))], weight, bias)
    w = workloads.Workload("", [(frames, labels)], vocab, hidden=2, activation="identity", trained=trained)
    mask, bound = lattice.computed_cells(w.batch(torch.device("cpu")))
    assert mask[t, t // 2].all() and mask.float().mean() < 0.5 and bound < 1e-6
    lattice.draw({"Made up": (mask.float(), mask, bound)}).savefig(tmp_path / "lattice.png")


def test_plain_pytorch_gives_the_divergences_cost(folder):
    output = run(command("docs/reference/divergence.md", "python bench/divergence.py") + " --batch 6", folder)
    costs = {}
    for line in output.splitlines():
        _, *cells = map(str.strip, line.split("|"))
        if cells[2:3] == ["gornnt"] or "PyTorch" in "".join(cells):
            costs.setdefault(tuple(cells[:2]), []).append(float(cells[6]))
    assert len(costs) == 4
    for ours, *theirs in costs.values():
        assert ours > 0 and theirs == pytest.approx([ours] * 2, rel=1e-3)


def test_the_pages_commands_outlive_a_peer_that_crashes(folder):
    (folder / "fast_rnnt.py").write_text("import os; os._exit(9)")
    page = "docs/reference/benchmarks.md"
    chosen = "--batch 1 --only 'libri float32' '*packed float32' parakeet parakeet-unsure 'chars float32'"
    chosen += " --contenders '*gornnt*' torchaudio tdt regular 'k2 pruned'"
    line = command(page, "python bench/run.py").replace(" joiner ", " ").replace(" recordings ", " ")
    subprocess.run(["go", "build", "-o", folder / "rnnt", "./cmd/rnnt"], cwd=ROOT, check=True)
    run(f"PATH=$PATH:. PYTHONPATH=$PYTHONPATH:. {line} {chosen}; [ $? = 1 ]", folder)

    results = json.loads((folder / "results.json").read_text())
    rows = {(row["table"], row["workload"], row["contender"]): row for row in results}
    assert [key for key, row in rows.items() if "ms" not in row] == [
        ("trained", "parakeet float32", "k2 pruned"),
        ("pruned", "libri float32", "k2 pruned"),
    ]
    ours, peer, floor = (rows["loss", "libri float32", name] for name in ("gornnt", "torchaudio", "floor"))
    assert ours["cost"] == pytest.approx(peer["cost"]) and ours["ratio"] == ours["ms"] / floor["ms"]
    for key in (("libri packed float32", "gornnt"), ("libri float32", "gornnt, in place")):
        assert rows[("layouts", *key)]["cost"] == pytest.approx(ours["cost"])
    stored, fused = (
        rows["pruned", "libri float32", name]["cost"] for name in ("gornnt.k2", "gornnt.k2, fused")
    )
    assert fused == pytest.approx(stored)

    (folder / page).parent.mkdir(parents=True)
    (folder / page).write_text((ROOT / page).read_text())
    run(command(page, "python bench/tables.py") + " && " + command(page, "python bench/chart.py"), folder)
    old, new = ((root / page).read_text() for root in (ROOT, folder))
    assert f"| libri float32 | gornnt | {ours['ms']:.3f} |" in new and "k2 pruned | failed" in new
    assert "| chars float32 | control |" in new and "| libri float32 | tdt |" in new
    assert new.split("## Accuracy")[1] == old.split("## Accuracy")[1]
    assert (folder / "docs/reference/benchmarks.png").read_bytes().startswith(b"\x89PNG")
