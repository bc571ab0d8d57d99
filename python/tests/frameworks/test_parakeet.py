"""examples/parakeet and bench/parakeet.py, with a tiny model, and in this process to spare the imports."""

import json
import re
import runpy
import shlex
import subprocess
import sys

import numpy as np
import pytest
import tiny_transformers as tiny
import torch
from batches import ROOT, snippets
from tools import module

soundfile = module("soundfile")
MODEL = "nvidia/parakeet-tdt-0.6b-v3"
TONES = {"ab": 300, "cd": 2500}


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples/parakeet")
    tiny.save_with_processor(MODEL)  # from_pretrained prefers a folder of the model's name


@pytest.fixture
def run(monkeypatch, capsys):
    def run(line):
        _, script, *arguments = shlex.split(line, comments=True)
        monkeypatch.setattr(sys, "argv", [script, *arguments])
        runpy.run_path(str(ROOT / script), run_name="__main__")
        return capsys.readouterr().out

    return run


def lines(start):
    blocks = snippets("docs/guides/parakeet.md", "sh")
    return [
        line for block in blocks for line in block.replace("\\\n", "").splitlines() if line.startswith(start)
    ]


def record(path, *words, rate=16000, channels=1):
    path.parent.mkdir(parents=True, exist_ok=True)
    samples = np.concatenate([np.sin(np.arange(rate // 4) * 2 * np.pi * TONES[w] / rate) for w in words]) / 2
    soundfile.write(path, np.stack([samples] * channels, 1), rate)


def error_rates(output):
    return [float(rate) for rate in re.findall(r"word error rate \w+: ([\d.]+)%", output)]


def test_a_folder(run, tmp_path, routes):
    for i in range(4):
        record(tmp_path / f"recordings/day {i}/talk.{('wav', 'FLAC')[i % 2]}", "ab", "cd", channels=1 + i % 2)
        (tmp_path / f"recordings/day {i}/talk.txt").write_bytes(b"\xef\xbb\xbfab\r\ncd\r\n")
    line = lines("python examples")[0] + " --steps 60 --batch-size 2 --learning-rate 0.05"
    before, after = error_rates(run(line))
    assert after < before and routes == {"fused"}
    assert (
        type(tiny.transformers.AutoProcessor.from_pretrained("parakeet-out")).__name__ == "ParakeetProcessor"
    )
    with pytest.raises(SystemExit):  # the result is not overwritten
        run(line)


def test_an4(run, tmp_path):
    (tmp_path / "an4/etc").mkdir(parents=True)
    for part, folder in ("train", "an4_clstk"), ("test", "an4test_clstk"):
        record(tmp_path / f"an4/wav/{folder}/one.wav", "ab", "cd", rate=8000)
        (tmp_path / f"an4/etc/an4_{part}.fileids").write_text(f"{folder}/one\n")
        (tmp_path / f"an4/etc/an4_{part}.transcription").write_text("<s> AB CD </s> (one)\n")
    subprocess.run(["sh", "-ec", lines("for")[0]], check=True)
    assert (tmp_path / "an4/wav/an4_clstk/one.txt").read_text().split() == ["ab", "cd"]
    assert len(error_rates(run(lines("python examples")[1] + " --steps 2"))) == 2

    before, after = (tiny.transformers.ParakeetForTDT.from_pretrained(f) for f in (MODEL, "parakeet-out"))
    torch.testing.assert_close(after.encoder.state_dict(), before.encoder.state_dict(), rtol=0, atol=0)
    assert not after.joint.head.weight.equal(before.joint.head.weight)


def manifest(tmp_path, *entries):
    record(tmp_path / "data/talk.wav", "ab", "cd")
    text = "".join(entry if isinstance(entry, str) else json.dumps(entry) + "\r\n\r\n" for entry in entries)
    (tmp_path / "data/train.jsonl").write_text(text, encoding="utf-8-sig")
    return tmp_path / "data/train.jsonl"


def test_a_manifest(tmp_path):
    import recordings

    whole = {"audio_filepath": "talk.wav", "text": "ab\tce\u0301", "duration": 0.5}
    part = {
        "audio_filepath": str(tmp_path / "data/talk.wav"),
        "text": "cd",
        "offset": 0.25,
        "duration": 0.125,
    }
    utterances = recordings.read(manifest(tmp_path, whole, part))
    assert [(u.text, len(u.recording.samples(8000))) for u in utterances] == [
        ("ab c\u00e9", 4000),
        ("cd", 1000),
    ]


@pytest.mark.parametrize(
    ("times", "samples"),
    [
        ({"duration": 0.25}, 4000),
        ({"duration": 0.25, "offset": None}, 4000),
        ({"duration": 0.125, "offset": 0.25}, 2000),
        ({"duration": 9}, 8000),
        ({"duration": 0}, 8000),
        ({"duration": -1, "offset": 0.125}, 6000),
    ],
)
def test_a_manifest_selects_the_samples_that_nemo_does(tmp_path, times, samples):
    import recordings

    segment = module("nemo.collections.asr.parts.preprocessing.segment")
    (utterance,) = recordings.read(manifest(tmp_path, {"audio_filepath": "talk.wav", "text": "ab", **times}))
    want = segment.AudioSegment.from_file(str(utterance.recording.path), **times).samples
    assert len(want) == samples
    np.testing.assert_array_equal(utterance.recording.samples(16000), want)


@pytest.mark.filterwarnings("error:the model would learn")
def test_characters_outside_the_vocabulary_are_named(run, tmp_path):
    entry = {"audio_filepath": "talk.wav", "text": "ab z cd 7"}
    with pytest.raises(UserWarning, match=r"<unk> for \['7', 'z'\]"):
        run(f"python examples/parakeet/finetune.py '{manifest(tmp_path, entry, entry)}'")


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("", "has no recordings"),
        ("talk.wav,ab cd", "line 1 of .* is not like .*: Expecting value at column 1"),
        ([{"audio_filepath": "talk.wav", "text": "ab"}], "each line must be one JSON object"),
        ({"audio_filepath": "talk.wav", "text": "ab", "offset": "0,2"}, '"0,2", which is not a number'),
        ({"audio_filepath": "talk.wav", "text": "ab", "duration": "3 s"}, '"3 s", which is not a number'),
        ({"audio_filepath": "talk.wav"}, 'line 1 of .* "text" is missing'),
        ({"audio_filepath": "talk.wav", "text": " "}, "transcript of .*talk.wav is empty"),
        ({"audio_filepath": "gone.wav", "text": "ab"}, "cannot read .*gone.wav: No such file"),
        ({"audio_filepath": "train.jsonl", "text": "ab"}, "is not audio"),
        ({"audio_filepath": "talk.wav", "text": "ab", "offset": 9}, "under 0.1 s of audio from 9 s"),
        ({"audio_filepath": "talk.wav", "text": "ab"}, "too few to hold any out"),
    ],
)
def test_bad_input(run, tmp_path, capsys, entry, message):
    with pytest.raises(SystemExit):
        run(f"python examples/parakeet/finetune.py '{manifest(tmp_path, entry)}'")
    assert re.search(message, capsys.readouterr().err)


def test_a_damaged_manifest_is_read_or_refused(tmp_path):
    import recordings

    path = manifest(tmp_path, {"audio_filepath": "talk.wav", "text": "ab", "offset": 0.1, "duration": 0.2})
    whole, random, outcomes = path.read_bytes(), np.random.default_rng(0), set()
    for _ in range(300):
        start = random.integers(len(whole))
        piece = random.choice([b"", b"null", b"[]", b"\xff", b"\\u0000", b'"', b"-", b"1e999", b"\n"])
        path.write_bytes(whole[:start] + piece + whole[start + random.integers(4) :])
        try:
            outcomes.add(all(len(u.recording.samples(16000)) >= 1599 for u in recordings.read(path)))
        except recordings.InputError:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}


@pytest.mark.filterwarnings("error:.*cannot be fused")
def test_the_lora_benchmark(run, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    line = f"{lines('python bench/lora')[0]} --config {MODEL}/config.json --seconds 0.5 --batch 2"
    assert [row.split("|")[2].strip().isdigit() for row in run(line).splitlines()[-3:]] == [True] * 3


def test_the_benchmark_survives_running_out_of_memory(run, monkeypatch):
    stock = tiny.transformers.ParakeetForTDT.get_audio_features

    def limited(model, input_features, **options):
        if len(input_features) > (3 if type(model) is tiny.transformers.ParakeetForTDT else 11):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return stock(model, input_features, **options)

    monkeypatch.setattr(tiny.transformers.ParakeetForTDT, "get_audio_features", limited)
    line = f"{lines('python bench')[0]} --config {MODEL}/config.json --seconds 0.5 --search-seconds 600"

    def table(options):
        return [
            [cell.strip() for cell in row.split("|")[1:-1]] for row in run(line + options).splitlines()[-2:]
        ]

    patched, stock_row = table(" --batch 2 --max-batch 64")
    assert (patched[0], patched[4], stock_row[0], stock_row[4]) == ("patched", "11", "stock", "3")
    assert float(patched[1]) == pytest.approx(float(stock_row[1]), abs=2e-3)
    assert [row[2:] for row in table(" --batch 5 --max-batch 8")][1] == ["does not fit", "", "3"]
