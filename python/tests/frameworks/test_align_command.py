"""gornnt-align's formats, refusals and corpus mode. It runs in this process, to spare the imports."""

import html
import itertools
import json
import random
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pysubs2
import pytest
import safetensors.torch
import tiny_nemo
import tiny_transformers as tiny
import tones
import torch
from batches import ROOT, snippets
from gornnt import JointBatch, Word
from gornnt._align import command, formats, manifest
from gornnt._align.aligner import Aligner
from gornnt._align.files import InputError
from gornnt._align.loading import DEFAULT_MODEL
from praatio import textgrid

SAID = "  bad cafe  gab            face  "


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tones.record("talk.mp3", SAID)
    Path("talk.txt").write_bytes(b"\xef\xbb\xbfBad cafe.\r\n\r\nGab face\r\n")


@pytest.fixture
def listener(monkeypatch):
    model = tones.Listener()
    monkeypatch.setattr(command, "_aligner", lambda *_: Aligner(model))
    return model


@pytest.fixture
def run(capsys):
    def run(line, status=0):
        assert command.main(shlex.split(line, comments=True)) == status
        return capsys.readouterr()

    return run


def documented(start):
    blocks = snippets("README.md", "sh") + snippets("docs/guides/align.md", "sh")
    return [line for block in blocks for line in block.splitlines() if line.startswith(start)]


def write_manifest(*entries):
    rows = [entry if isinstance(entry, bytes) else json.dumps(entry).encode() for entry in entries]
    Path("train.jsonl").write_bytes(b"\r\n".join(rows))


def entry(text, **fields):
    return {"audio_filepath": "talk.mp3", "text": text, **fields}


def results(name="out.jsonl"):
    return [json.loads(row) for row in Path(name).read_text().splitlines()]


def test_the_documented_commands(run):
    tiny.save_with_processor(DEFAULT_MODEL)  # from_pretrained prefers a folder of the model's name
    write_manifest(entry("bad cafe"))
    for line in documented("gornnt-align"):
        run(line.removeprefix("gornnt-align"))
    assert {"talk.srt", "talk.png", "aligned.jsonl"} <= {path.name for path in Path().iterdir()}


def test_a_nemo_file(run):
    Path("saved").mkdir()
    tiny_nemo.model("tdt").save_to("saved/model.nemo")
    Path("talk.txt").write_text("Bad cab.")
    outputs = [
        json.loads(run(f"talk.mp3 talk.txt --model {name}").out) for name in ("saved/model.nemo", "saved")
    ]
    assert outputs[0] == outputs[1] and [word["text"] for word in outputs[0]["words"]] == ["Bad", "cab."]


def test_a_joint_that_cannot_be_fused_is_refused(run):
    tiny_nemo.model("hat", activation="relu").save_to("model.nemo")
    assert "cannot be fused" in run("talk.mp3 talk.txt --model model.nemo", status=1).err


def test_each_format(run, listener):
    want = [("Bad", 0.16, 0.4), ("cafe.", 0.48, 0.8), ("Gab", 0.96, 1.2), ("face", 2.16, 2.48)]
    printed = run("talk.mp3 talk.txt").out
    assert [tuple(word.values())[:3] for word in json.loads(printed)["words"]] == want
    for name in "a.json", "a.SRT", "a.vtt", "a.ctm", "a.TextGrid":
        assert run(f"talk.mp3 -o {name} talk.txt").out == ""
    assert Path("a.json").read_text() == printed
    cues = (
        "1\n00:00:00,160 --> 00:00:00,960\nBad cafe.\n\n2\n00:00:00,960 --> 00:00:01,960\nGab\n\n"
        "3\n00:00:02,160 --> 00:00:02,800\nface\n\n"
    )
    assert Path("a.SRT").read_text() == cues and Path("a.vtt").read_text() == "WEBVTT\n\n" + cues.replace(
        ",", "."
    )
    assert re.fullmatch(r"talk 1 0.480 0.320 cafe\. 0.99\d\d", Path("a.ctm").read_text().splitlines()[1])
    intervals = textgrid.openTextgrid("a.TextGrid", False).getTier("words").entries
    assert [(label, start, end) for start, end, label in intervals] == want


def written(name, text):
    words = [Word(word, i / 4, (i + 1) / 4, 0.5) for i, word in enumerate(text.split())]
    formats.WRITERS[Path(name).suffix](Path(name), formats.Result(";; my talk", len(words) / 4, text, words))
    return Path(name).read_text()


def cue_texts(subtitles):
    return re.findall(r"\d --> [\d:.,]+\n(.*?)\n\n", subtitles, re.S)


def test_the_users_text_stays_text():
    text = r'<i>a</i> {\p1} {\an8}b c:\new\home \N --> R&D &lt; "q" "" {x} 1<2'
    assert html.unescape(" ".join(cue_texts(written("a.vtt", text)))).split() == text.split()
    assert not re.search("<|-->", "".join(cue_texts(written("a.vtt", text))))
    srt = " ".join(cue_texts(written("a.srt", text)))
    assert srt.replace("\u2060", "").split() == text.split() and not re.search(r"</?i|\{\\|\\[nNh]|-->", srt)
    rows = [row.split() for row in written("a.ctm", text).splitlines()]
    assert [(row[0], row[4]) for row in rows] == [("___my_talk", word) for word in text.split()]
    quoted = re.findall(r'text = "(.*)"', written("a.textgrid", text))
    assert quoted[: len(text.split())] == text.replace('"', '""').split()


def test_subtitles_are_readable():
    text = (
        "Dr. J. Smith came, e.g. today. “Why?” Nobody in the whole of that long and narrow valley could have "
        "told you, although many of them had lived there since before the railway was built across the river."
    )
    cues = cue_texts(written("a.srt", text))
    assert cues[:2] == ["Dr. J. Smith came, e.g. today.", "“Why?”"] and cues[2].endswith("told you,")
    assert " ".join(cues).split() == text.split() and len(cues[-1].split()) > 2
    assert all(len(cue.splitlines()) <= 2 and max(map(len, cue.splitlines())) <= 42 for cue in cues)

    words = [Word(token, i, i + 1, 1) for i, token in enumerate(["東京", "です。", "はい", "OK"])]
    formats.WRITERS[".srt"](Path("a.srt"), formats.Result("a", 4, "東京です。はい OK", words))
    assert cue_texts(Path("a.srt").read_text()) == ["東京です。", "はい OK"]


def test_a_passage_that_is_not_said_keeps_its_text_in_each_format(run, listener):
    Path("talk.txt").write_text(text := "Ee. " * 30 + "bad cafe gab face")
    tones.record("talk.wav", SAID.lstrip())
    for name in "a.vtt", "a.TextGrid":
        run(f"talk.wav talk.txt -o {name}")
    cues = pysubs2.load("a.vtt")
    assert " ".join(cue.plaintext for cue in cues).split() == text.split()
    assert all(a.start < a.end <= b.start for a, b in itertools.pairwise(cues))
    intervals = textgrid.openTextgrid("a.TextGrid", False).getTier("words").entries
    assert [interval.label for interval in intervals] == text.split() and intervals[30].start < 0.01


@pytest.mark.parametrize("repeats", [1, 40])
def test_the_plot(run, listener, monkeypatch, repeats):
    import matplotlib

    monkeypatch.setitem(matplotlib.rcParams, "svg.fonttype", "none")
    tones.record("talk.wav", SAID * repeats)
    Path("talk.txt").write_text("bad cafe gab face " * (repeats - 1) + "bad $\\x{$<b>\x01 gab face")
    assert run("talk.wav talk.txt --plot a.svg").err.count("warning: the model cannot spell") == 1
    texts = {text.text: text.get("style") for text in ElementTree.parse("a.svg").findall(".//{*}text")}
    assert "#b2182b" in texts["$\\x{$<b>"] and "#b2182b" not in texts["gab"]


@pytest.mark.parametrize(
    ("line", "text", "message"),
    [
        ("gone.wav talk.txt", None, "cannot read gone.wav: No such file"),
        ("talk.mp3 gone.txt", None, "cannot read gone.txt: No such file"),
        ("talk.txt talk.mp3", None, "talk.txt is not audio"),
        ("talk.mp3 talk.txt", b"\xef\xbb\xbf \r\n", "text is empty"),
        ("talk.mp3 talk.txt", "café".encode("cp1252"), "not text in UTF-8"),
        ("talk.mp3 talk.txt", "cafe".encode("utf-16-le"), "not text in UTF-8"),
        ("talk.mp3 talk.txt", b"bad " * 99, "more text than the audio can hold: 297 characters in 2.8 s"),
        ("talk.mp3 talk.txt -o a.docx", None, "must end in .json"),
        ("talk.mp3 talk.txt -o gone/a.srt", None, "cannot write gone/a.srt"),
        ("talk.mp3 talk.txt --plot a.gif", None, "must end in .png"),
        ("talk.mp3 talk.txt --device gpu", None, "must be cpu, cuda"),
        ("talk.mp3 talk.txt --device cuda:99", None, "no device cuda:99"),
        ("talk.mp3 talk.txt --model gone.nemo", None, "cannot load the model gone.nemo: No such file"),
        ("talk.mp3 talk.txt --model .", None, "holds no model"),
        ("talk.mp3 talk.txt --model talk.txt", None, "cannot load the model talk.txt"),
        ("--manifest talk.txt -o talk.txt", None, "would be overwritten"),
        ("--manifest talk.txt -o a.jsonl", b"\n", "has no recordings"),
    ],
)
def test_refusals_name_the_cause_and_leave_nothing(run, line, text, message):
    if text:
        Path("talk.txt").write_bytes(text)
    error = run(f"-o a.srt {line}", status=1).err
    assert message in error and error.count("\n") == 1
    assert sorted(path.name for path in Path().iterdir()) == ["talk.mp3", "talk.txt"]


def test_a_corpus(run, listener):
    tones.record("long.wav", SAID * 12)
    good = [
        entry("bad cafe", duration=0.96, speaker="é"),
        entry("bad cafe gab face " * 12, audio_filepath="long.wav"),
        entry("gab fade", offset=0.88),
        entry("face", offset=2, duration=0.64),
    ]
    bad = [
        b"{not JSON",
        b'{"text": "\xff"}',
        entry("bad", audio_filepath="gone.wav"),
        entry("123"),
        entry(""),
    ]
    write_manifest(good[0], *bad, b"", *good[1:])
    output = run("--manifest train.jsonl -o out.jsonl", status=1)

    rows = results()
    assert re.findall(r"line (\d) of train.jsonl", output.err) == list("23456")
    assert ["alignment_error" in row for row in rows] == [False] + 5 * [True] + 3 * [False]
    assert rows[1]["line"] == "{not JSON" and "gone.wav" in rows[3]["alignment_error"]
    for row, given in zip([rows[0], *rows[6:]], good, strict=True):
        assert (
            row.items() >= given.items() and [word["text"] for word in row["words"]] == given["text"].split()
        )
        assert row["min_confidence"] == min(word["confidence"] for word in row["words"])
    assert (rows[-1]["words"][0]["start"], rows[-1]["words"][0]["end"]) == (0.16, 0.48)  # from the offset
    assert rows[-2]["cost_per_label"] > 2 * max(rows[i]["cost_per_label"] for i in (0, -3, -1))
    assert re.search(
        r"suspect lines:\n.*\n +9 .* gab fade\n(.*\n)*.*suspect words:\n.*\n +9 .* fade\n$", output.out
    )
    assert not list(Path().glob("*.progress"))


@pytest.mark.parametrize("method", ["align", "loss"])
def test_paths_that_spread_too_far_lose_only_their_line(run, listener, monkeypatch, method):
    """The core needs a lattice of 2^24 cells to refuse, so this stands in for it, with the same words."""
    message, real = "spread over more than", getattr(JointBatch, method)
    assert message in (ROOT / "internal/refine/refine.go").read_text()

    def refusing(batch, *arguments, **options):
        if batch.target_lengths.max() > 7:
            raise RuntimeError(f"the paths of utterance 0 {message} 1024 labels at an average frame")
        return real(batch, *arguments, **options)

    monkeypatch.setattr(JointBatch, method, refusing)
    write_manifest(entry("bad cafe gab face"), entry("bad cafe"))
    error = run("--manifest train.jsonl -o out.jsonl", status=1).err
    assert "line 1 of train.jsonl: much of the text does not match the recording" in error
    assert ["words" in row for row in results()] == [False, True]


def test_an_interrupted_corpus_goes_on_where_it_stopped(run, listener, monkeypatch):
    write_manifest(*(entry("bad cafe", duration=1 + i % 7 / 4, id=i) for i in range(40)))
    run("--manifest train.jsonl -o whole.jsonl")
    lengths = sum(listener.batches, [])
    assert lengths == sorted(lengths, reverse=True) and 2 < len(listener.batches) < 6

    def stopping(pieces):
        if listener.batches:
            raise KeyboardInterrupt
        return tones.Listener.encode(listener, pieces)

    listener.batches.clear()
    with monkeypatch.context() as patch:
        patch.setattr(listener, "encode", stopping)
        run("--manifest train.jsonl -o out.jsonl", status=130)
    assert not Path("out.jsonl").exists()
    journal = Path("out.jsonl.progress/rank-0")
    journal.write_bytes(journal.read_bytes()[:-9])  # as a crash in the middle of a write leaves it
    run("--manifest train.jsonl -o out.jsonl")
    assert sum(map(len, listener.batches)) == 40 + 1 and results() == results("whole.jsonl")


def test_ranks_share_a_corpus(run, listener):
    write_manifest(*(entry("bad cafe", duration=1 + i / 8) for i in range(5)))
    run("--manifest train.jsonl -o whole.jsonl")
    Path("gornnt-align").write_text(f"""#!{sys.executable}
import os, pathlib, sys
sys.path[:0] = {[str(ROOT / "python"), str(ROOT / "python/tests"), str(Path(__file__).parent)]}
import tones
import torch
from gornnt._align import aligner, command
model = tones.Listener()
command._aligner = lambda *_: aligner.Aligner(model)
status = command.main()
pathlib.Path("count-" + os.environ["RANK"]).write_text(str(sum(map(len, model.batches))))
sys.exit(status)""")
    Path("gornnt-align").chmod(0o755)
    (line,) = documented("torchrun")
    line = re.sub(r"node \S+", "node 2 --local-addr 127.0.0.1", line).replace(
        "gornnt-align", "./gornnt-align"
    )
    launch = [sys.executable, "-m", "torch.distributed.run", *shlex.split(line, comments=True)[1:]]
    done = subprocess.run(launch, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    assert results("aligned.jsonl") == results("whole.jsonl") and done.stdout.count("5 lines aligned") == 1
    assert [Path(f"count-{rank}").read_text() for rank in (0, 1)] == ["3", "2"]


def test_a_damaged_manifest_loses_only_its_damaged_line():
    whole = json.dumps(entry("bad", offset=0.1, duration=0.5)).encode()
    pieces = [
        b"",
        b"null",
        b"[" * 9999,
        b"\xff",
        b"\\u0000",
        b"\\ud800",
        b'"',
        b"-",
        b"e308",
        b"9" * 5000,
        b"~",
    ]
    draw, outcomes = random.Random(0), set()
    for _ in range(400):
        start = draw.randrange(len(whole))
        write_manifest(whole, whole[:start] + draw.choice(pieces) + whole[start + draw.randrange(3) :], whole)
        first, damaged, last = manifest.read(Path("train.jsonl"))
        assert first.utterance() == last.utterance() and last.number == 3
        try:
            outcomes.add(len(damaged.utterance()[0].samples(16000)) >= 1599)
        except InputError:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}


def test_the_benchmarks(monkeypatch, capsys):
    tiny.save_with_processor(DEFAULT_MODEL)
    Path("an4/etc").mkdir(parents=True)
    Path("an4/wav").mkdir()
    tones.record("an4/wav/one.wav", SAID, rate=8000)
    Path("an4/etc/an4_train.fileids").write_text("one\n")
    Path("an4/etc/an4_train.transcription").write_text("<s> BAD CAFE GAB FACE </s> (one)\n")
    batch = tones.Listener().joint_batch([torch.eye(8)], [[0, 1, 2]])
    names = "encoder_out", "predictor_out", "weight", "targets", "logit_lengths", "target_lengths"
    tensors = {name: getattr(batch, name) for name in names} | {"bias": torch.zeros(len(batch.weight))}
    options = json.dumps({"blank": batch.blank, "durations": batch.durations})
    safetensors.torch.save_file(tensors, "trained.safetensors", {"options": options})
    monkeypatch.syspath_prepend(ROOT / "bench")
    accuracy, speed = documented("python bench/align_")[:2]
    for line in f"{accuracy} --minutes 0.5 --only gornnt", f"{speed} --minutes 0.5 --config {DEFAULT_MODEL}":
        _, script, *arguments = shlex.split(line)
        monkeypatch.setattr(sys, "argv", [script, *arguments])
        runpy.run_path(str(ROOT / script), run_name="__main__")
    output = capsys.readouterr().out
    assert re.search(r"\| gornnt \| as it is \| [\d.]+% of 44 \|", output) and "| together |" in output
