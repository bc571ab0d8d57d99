"""Training as users do it: the AN4 example on a made-up corpus, several processes, and Ctrl-C."""

import contextlib
import gc
import importlib
import json
import os
import re
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import gornnt
import numpy as np
import pytest
import torch
from batches import ROOT, indices, snippets
from k2_cases import fast_rnnt
from tools import module

soundfile = module("soundfile")

EXAMPLE = ROOT / "examples/an4"
PITCHES = {"ONE": 300, "TWO": 700, "YES": 1400, "NO": 2600}
ENVIRONMENT = {
    **os.environ,
    "PYTHONPATH": str(ROOT / "python"),
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
}


def write_corpus(root, rate=8000, encoding="ULAW"):
    """AN4's layout, with a tone for each word."""
    rng, noise = np.random.default_rng(0), np.random.default_rng(1)
    (root / "etc").mkdir(parents=True)
    for part, count, line in ("train", 60, "<s> {} </s> ({})\n"), ("test", 4, "{} ({})\n"):
        (root / "wav" / part).mkdir(parents=True)
        names, lines = "", ""
        for i in range(count):
            words = rng.permutation(list(PITCHES))[: rng.integers(2, 5)]
            pitch = np.repeat([p for word in words for p in (0, PITCHES[word])], rate // 6)
            sound = 0.3 * np.sin(2 * np.pi * pitch * np.arange(len(pitch)) / rate)
            sound += noise.normal(0, 0.01, len(pitch))
            soundfile.write(root / f"wav/{part}/{part}{i}.wav", sound, rate, encoding)
            names += f"{part}/{part}{i}\n"
            lines += line.format(" ".join(words), f"{part}{i}")
        (root / f"etc/an4_{part}.fileids").write_text(names)
        (root / f"etc/an4_{part}.transcription").write_text(lines)
    return root


@pytest.fixture
def data(tmp_path):
    return write_corpus(tmp_path / "an4")


@pytest.fixture
def example(monkeypatch):
    """Imports a module of the example."""
    monkeypatch.syspath_prepend(EXAMPLE)
    return importlib.import_module


@pytest.fixture
def train(example, monkeypatch, tmp_path):
    """Runs the example in this process, on the GPU if there is one, and returns its metrics."""

    def run(data, *flags):
        monkeypatch.setattr(sys, "argv", ["train.py", str(data), "--out", str(tmp_path / "out"), *flags])
        example("train").main()
        return outputs(tmp_path / "out")

    gc.collect()  # a forked worker must not be the one to free an earlier test's GPU objects
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # on a busy machine, threads that wait for each other are far slower
    yield run
    torch.set_num_threads(threads)


def outputs(folder):
    assert sorted(p.name for p in folder.iterdir()) == [
        "alignment.png",
        "loss.png",
        "metrics.json",
        "model.pt",
    ]
    assert all(p.read_bytes().startswith(b"\x89PNG") for p in folder.glob("*.png"))
    return json.loads((folder / "metrics.json").read_text())


@contextlib.contextmanager
def launch(*arguments):
    """Python in a process group of its own, as a shell would start it."""
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=ENVIRONMENT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
        # A background job inherits an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)


def torchrun(*arguments):
    flags = "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"
    with launch("-m", "torch.distributed.run", *flags, "--local-addr=127.0.0.1", *arguments) as process:
        output = process.communicate(timeout=300)[0].decode()
    assert process.returncode == 0, output
    return output


@pytest.mark.parametrize("loss", ["fused", "tdt"])
def test_example_learns_the_tones(train, data, loss):
    metrics = train(data, "--loss", loss, "--steps", "100")
    losses = metrics["losses"]
    assert len(losses) == 100 and losses[-1] < losses[0] / 10
    assert metrics["wer"] < 0.3
    assert 0 < metrics["skipped_share"] < 1
    # Four words are too few for bounds to pay.
    assert metrics["computed_shares"] == ([1] * 100 if loss == "fused" else [])
    assert metrics["step_ms"] > 0 and metrics["peak_memory_mib"] > 0


def test_three_losses_give_one_curve(train, data, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # float32 shows a smaller difference
    fused, plain, theirs = (
        train(data, "--loss", loss, "--steps", "4")["losses"] for loss in ("fused", "plain", "torchaudio")
    )
    assert fused == pytest.approx(theirs, rel=1e-3) and plain == pytest.approx(theirs, rel=1e-3)


def test_two_views_have_the_same_frames_and_words(example, data):
    corpus = example("corpus")
    batch = corpus.TrainingBatches(corpus.load(data)[0], ["", "", *PITCHES], 0, 0, views=2)[0]
    features, *rest = (t.chunk(2) for t in batch)
    assert len(features[0]) == 32 and all(torch.equal(*halves) for halves in rest)
    assert not any(map(torch.equal, *features))


def test_the_guides_consistency_and_teacher_add_to_the_cost(train, data, tmp_path, monkeypatch):
    def first_cost(*flags):
        return train(data, *flags, "--steps", "1", "--out", "out")["losses"][0]

    monkeypatch.chdir(tmp_path)
    (block,) = (block for block in snippets("docs/guides/training.md", "sh") if "--teacher" in block)
    consistent, distilled = (line.split()[3:] for line in block.splitlines())
    assert first_cost("--consistency", "0") < first_cost(*consistent)
    Path("out").rename("an4-out")
    assert first_cost("--width", "88") < first_cost(*distilled)


def test_a_teacher_that_does_not_fit_is_named(example, train, data, tmp_path, capsys):
    model, words = example("model"), ["<blank>", "<unknown>", *sorted(PITCHES)]
    model.save(model.Transducer(6, "tdt", 4), words, tmp_path / "tdt.pt")
    model.save(model.Transducer(6, "fused", 4), words[::-1], tmp_path / "other.pt")
    for path, message in {
        tmp_path / "tdt.pt": "is a TDT model",
        tmp_path / "other.pt": "other words",
        tmp_path / "missing.pt": "No such file",
        data / "etc/an4_test.fileids": "is not a model.pt",
        tmp_path / "out/model.pt": "would be saved over",
    }.items():
        with pytest.raises(SystemExit, match="2"):
            train(data, "--teacher", str(path))
        assert message in capsys.readouterr().err


def test_the_pruned_curve_is_fast_rnnts(train, data):
    fast_rnnt()
    ours, theirs = (train(data, "--loss", loss, "--steps", "4")["losses"] for loss in ("pruned", "fast-rnnt"))
    assert (
        ours == pytest.approx(theirs, rel=1e-2 if torch.cuda.is_available() else 1e-3) and ours[-1] < ours[0]
    )


def test_tdt_starts_from_the_same_weights(example):
    weights = []
    for loss in "fused", "tdt":
        torch.manual_seed(0)
        weights.append(list(example("model").Transducer(9, loss).parameters()))
    assert all(torch.equal(a, b[: len(a)]) for a, b in zip(*weights, strict=True))


def test_skipped_share_keeps_what_lies_between(example):
    least = 2**-24 / 4
    occupancy = torch.tensor([[1, 0, least, 0], [0, 1, least / 2, 0], [0, 0, 0, 0]])
    assert example("report").skipped_share([occupancy, torch.ones(2, 2)]) == 8 / 16


def test_forms_of_the_corpus(example, data, tmp_path):
    load = example("corpus").load
    with tarfile.open(tmp_path / "an4.tar.xz", "w:xz") as archive:
        archive.add(data, "an4")
    wide = write_corpus(tmp_path / "wide", 16000, "PCM_16")
    want = sum(load(data), [])
    assert len(want) == 64 and {word for u in want for word in u.words} == set(PITCHES)
    for path, likeness in (tmp_path, 0.9999), (tmp_path / "an4.tar.xz", 0.9999), (wide, 0.3):
        for a, b in zip(sum(load(path), []), want, strict=True):
            assert a.words == b.words
            assert torch.cosine_similarity(a.features.flatten(), b.features.flatten(), dim=0) > likeness


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("etc/an4_train.fileids", None, "has no etc/an4_train.fileids"),
        ("etc/an4_test.fileids", "", "an4_test.fileids is empty"),
        ("etc/an4_test.transcription", None, "No such file.*an4_test.transcription"),
        ("etc/an4_train.transcription", "ONE (train0)", "no words for train/train1"),
        ("wav/test/test1.wav", None, "test1.wav is missing"),
        ("wav/test/test1.wav", "not a sound", "test1.wav"),
    ],
)
def test_a_broken_corpus_is_named(train, data, capsys, name, content, message):
    (data / name).unlink()
    if content is not None:
        (data / name).write_text(content)
    with pytest.raises(SystemExit, match="2"):
        train(data)
    assert re.search(message, capsys.readouterr().err)


def test_a_file_that_is_no_archive_is_named(example, data):
    with pytest.raises(example("corpus").CorpusError, match="neither a folder nor a whole tar archive"):
        example("corpus").load(data / "wav/test/test0.wav")


def test_ctrl_c(data, tmp_path):
    with launch(EXAMPLE / "train.py", data, "--steps", 1000, "--out", tmp_path / "out") as process:
        output = b""
        while b"of cells computed" not in output:
            output += (more := os.read(process.stdout.fileno(), 4096))
            assert more, output.decode()
        assert len(Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()) == 2
        os.killpg(process.pid, signal.SIGINT)
        # The workers hold the pipe too, so this also waits for them.
        output = process.communicate(timeout=15)[0].decode()
    assert process.returncode == 130
    assert output.endswith("interrupted\n") and "Traceback" not in output, output


class Joiner(torch.nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.loss = loss
        self.encoder, self.predictor = torch.nn.Linear(5, 8), torch.nn.Embedding(9, 8)
        self.joint = gornnt.JointRNNTLoss(8, 9)

    def forward(self, features, targets, *lengths):
        encoded, predicted = self.encoder(features), self.predictor(torch.nn.functional.pad(targets, (1, 0)))
        if self.loss == "fused":
            return self.joint(encoded, predicted, targets, *lengths)
        if self.loss == "consistency":
            rest = predicted, *self.joint.parameters(), targets, *lengths
            views = (gornnt.JointBatch(view, *rest) for view in (encoded, self.encoder(features.relu())))
            return gornnt.joint_kl_loss(*views, symmetric=True)
        logits = self.joint.linear(torch.tanh(encoded[:, :, None] + predicted[:, None]))
        return gornnt.rnnt_loss(logits, targets, *lengths)


LOSSES = "stored", "fused", "consistency"


def gradients(loss, rows=slice(None), wrap=lambda model: model):
    """Of two steps, since DistributedDataParallel rebuilds its buckets after the first."""
    torch.manual_seed(0)
    model = wrap(Joiner(loss).double())
    for _ in range(2):
        batch = torch.randn(4, 7, 5).double(), *indices(frames=(7, 4, 6, 3), labels=(2, 4, 0, 3))
        model(*(t[rows] for t in batch)).backward()
    return [p.grad for p in model.parameters()]


def test_two_processes_give_the_gradients_of_one(tmp_path):
    torchrun(__file__, tmp_path)
    want = [gradients(loss) for loss in LOSSES]
    for rank in 0, 1:
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), want, rtol=1e-12, atol=1e-12)


if __name__ == "__main__":  # each of that test's two processes
    torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank()
    half, wrap = slice(2 * rank, 2 * rank + 2), torch.nn.parallel.DistributedDataParallel
    torch.save([gradients(loss, half, wrap) for loss in LOSSES], Path(sys.argv[1], f"{rank}.pt"))
    torch.distributed.destroy_process_group()
