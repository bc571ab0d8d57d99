"""align_words: times and confidences in a language of tones, and each framework's tiny models."""

import itertools
import math
import pickle
import random
import re
import subprocess
import sys

import gornnt
import numpy as np
import pytest
import tiny_nemo
import tiny_transformers as tiny
import tones
import torch
from batches import ROOT, snippets
from gornnt._align import (
    anchors,
    audio,
    cells,
    confidence,
    encoder,
    memory,
    models,
    path,
    revision,
    silence,
    spelling,
    timing,
)
from gornnt._align.aligner import Aligner
from gornnt._align.words import SUSPECT_BELOW


def align(said, text, model=None):
    return Aligner(model or tones.Listener()).words(tones.say(said), text, False)


def times(words):
    return [(word.start, word.end) for word in words]


def true_times(said):
    return [
        (round(m.start() * tones.FRAME, 3), round(m.end() * tones.FRAME, 3))
        for m in re.finditer(r"\w+", said)
    ]


def check_contract(words, text, seconds):
    assert [word.text for word in words] == text.split()
    edges = [0, *itertools.chain.from_iterable(times(words)), seconds]
    assert edges == sorted(edges) and all(
        word.start < word.end and 0 <= word.confidence <= 1 for word in words
    )


@pytest.mark.parametrize("durations", [(0, 1), (1,), ()])
def test_words_come_back_as_written_at_their_times(durations):
    said, text = "  bad  cafe    gab   face  ", "\ufeff“Bad,\r\n\r\ncafe\u0301\u00a0gab (face)."
    words = align(said, text, tones.Listener(durations))
    assert [word.text for word in words] == ["“Bad,", "cafe\u0301", "gab", "(face)."]
    assert times(words) == true_times(said)
    assert min(word.confidence for word in words) > 0.99  # although the model hardly expects a capital


def test_no_time_shifts_at_a_seam():
    draw = random.Random(0)
    said = "".join("".join(draw.choices(tones.LETTERS, k=5)) + " " * draw.randint(1, 3) for _ in range(160))
    model = tones.Listener()
    assert times(align(said, said, model)) == true_times(said)
    assert len(model.batches) == 1 + 5 and max(map(max, model.batches)) <= 26


def test_wrong_and_extra_words_are_suspect():
    words = align("bad  cafe  gab  face  dab", "bad cage gab egg face dab")
    assert [word.text for word in words if word.confidence < SUSPECT_BELOW] == ["cage", "egg"]


def test_a_passage_that_the_text_lacks_moves_no_other_word():
    said = "bad  fage  cc cc cc cc  gab  fade"
    assert times(align(said, "bad fage gab fade")) == true_times(said)[:2] + true_times(said)[-2:]


def test_a_passage_that_is_not_said_collapses_although_the_model_expects_durations():
    said = "bad fage gab fade dab"
    words = align(said, "bad fage " + "cc " * 20 + "gab fade dab", tones.Listener(duration_lead=20))
    # Each of the 20 words takes 0.1 ms.
    np.testing.assert_allclose(times(words[:2] + words[-3:]), true_times(said), rtol=0, atol=0.002)
    assert [word.confidence < SUSPECT_BELOW for word in words] == 2 * [False] + 20 * [True] + 3 * [False]


class Sharp(tones.Listener):
    """As under a real model, a label that is not said costs far more in some frames than in others."""

    def joint_batch(self, encoded, labels):
        batch = super().joint_batch(encoded, labels)
        for token in "c", "C", "▁c", "▁C":
            batch.weight[self.vocabulary[token]] = -60
            batch.weight[self.vocabulary[token], tones.LETTERS.index("g")] = 0
        return batch


@pytest.mark.parametrize("durations", [(0, 1), ()])
def test_words_that_are_not_said_draw_no_right_word_to_where_they_cost_least(monkeypatch, durations):
    said, text = "bad  fed  bee      g  fade", "bad cc cc fed bee fade"

    def right_starts():
        return [word.start for word in align(said, text, Sharp(durations)) if word.text != "cc"]

    want = [start for start, _ in true_times(said.replace("g", " "))]
    assert right_starts() == want
    monkeypatch.setattr(revision, "_MOST_CELLS", 0)
    assert right_starts() != want


@pytest.mark.parametrize("durations", [(0, 1), ()])
def test_a_long_passage_that_is_not_said_draws_no_right_word_along(monkeypatch, durations):
    draw = random.Random(0)
    said = ["".join(draw.sample("abdef", 4)) for _ in range(80)]
    sound, text = " ".join(said) + " g", " ".join([*said[:40], *["cc"] * 60, *said[40:]])

    def right_starts():
        return [word.start for word in align(sound, text, Sharp(durations)) if word.text != "cc"]

    want = [start for start, _ in true_times(sound)[:-1]]
    assert right_starts() == want
    monkeypatch.setattr(anchors, "_SHORTEST_SECONDS", math.inf)
    monkeypatch.setattr(revision, "_MOST_CELLS", 20_000)
    assert right_starts() != want


@pytest.mark.parametrize("durations", [(0, 1), (1,), ()])
def test_no_time_shifts_where_a_lattice_is_cut(monkeypatch, durations):
    draw, lengths = random.Random(0), []
    sounds = [" ".join("".join(draw.sample("abdef", 4)) for _ in range(words)) for words in (90, 5)]
    aligner, find, align_part = Aligner(tones.Listener(durations)), anchors.find, path._align
    monkeypatch.setattr(path, "_PART_SECONDS", 5)
    monkeypatch.setattr(path, "_align", lambda *a: lengths.append(int(a[0].logit_lengths)) or align_part(*a))

    def a_frame_late(*arguments):
        return anchors.Landmarks([anchors.Anchor(u, t + 1) for u, t in find(*arguments).anchors], [])

    monkeypatch.setattr(anchors, "find", a_frame_late)
    utterances = [aligner.utterance(tones.say(sound), sound) for sound in sounds]
    encoded = encoder.encode(aligner.model, [utterance.samples for utterance in utterances], lambda _: None)
    assert [times(one.words) for one in aligner.align(utterances, encoded)] == list(map(true_times, sounds))
    assert len(lengths) > 6 and max(lengths) < 100


def test_anchors_give_way_if_they_leave_no_path():
    draw = random.Random(0)
    said = ["".join(draw.choices("abdef", k=4)) for _ in range(60)]
    sound, text = " ".join(said) + " " * 200, " ".join([*said[:30], *["cc"] * 50, *said[30:]])
    check_contract(align(sound, text, tones.Listener((1,))), text, len(tones.say(sound)) / 16000)


def test_the_longest_increasing_subsequence():
    draw = random.Random(0)
    for length in range(9):
        values = draw.sample(range(20), length)
        found = [values[k] for k in reversed(list(anchors._longest_increasing(values)))]
        every = [list(c) for n in range(length + 1) for c in itertools.combinations(values, n)]
        increasing = [chosen for chosen in every if chosen == sorted(chosen)]
        assert found in increasing and len(found) == len(increasing[-1])


def test_a_wrong_word_takes_the_speech_between_its_neighbours():
    said = "bad      fee      dab"
    assert times(align(said, "bad ccc dab", Sharp())) == true_times(said)


def test_words_squeezed_into_one_frame_share_their_lowest_confidence():
    words = [spelling.Spelling("a", [u], True) for u in range(5)]
    probabilities = [0.9, 0.02, 1e-6, 0.3, 0.8]
    assert confidence.of_words(words, [0, 4, 4, 4, 4], probabilities) == [0.9, 1e-6, 1e-6, 1e-6, 0.8]


def test_a_long_text_of_another_recording_is_refused_before_its_lattice(monkeypatch):
    def phrases(seed):
        draw = random.Random(seed)
        return ["".join(draw.choices(tones.LETTERS, k=4)) + " " for _ in range(200)]

    said, other = phrases(0), phrases(1)
    spoken = "".join(said)
    align(spoken, "".join(other[:20]))  # a small lattice is never refused
    monkeypatch.setattr(anchors, "_REFUSED_FROM", 0)
    monkeypatch.setattr(revision, "_MOST_CELLS", 0)
    third_wrong = [(other if i % 3 == 0 else said)[i] for i in range(200)]
    for text in said[90:110], other + said, third_wrong:
        align(spoken, "".join(text))
    align("bad cafe " * 100, "bad cafe " * 100)

    monkeypatch.delattr(gornnt.JointBatch, "align")
    out_of_order = [word for i in reversed(range(0, 200, 10)) for word in said[i : i + 10]]
    for sound, text in (spoken, other), (spoken, out_of_order), (" " * 999, said):
        with pytest.raises(ValueError, match="text does not match the recording"):
            align(sound, "".join(text))


def random_words(seed, count):
    draw = random.Random(seed)
    return ["".join(draw.sample(tones.LETTERS, 4)) for _ in range(count)]


@pytest.mark.parametrize("durations", [(0, 1), (1,), ()])
def test_a_long_stretch_that_does_not_match_is_cut_into_small_parts(monkeypatch, durations):
    refrain, verse, lattices = random_words(0, 40), random_words(1, 40), []
    said = refrain + verse + random_words(2, 400) + refrain + random_words(3, 400) + verse[::-1]
    text = refrain + verse + random_words(4, 300) + refrain + random_words(5, 340) + verse[::-1]

    def counted(method):
        def call(batch, *arguments, **options):
            lattices.append(int(batch.logit_lengths * batch.target_lengths))
            return method(batch, *arguments, **options)

        return call

    for name in "align", "loss":
        monkeypatch.setattr(gornnt.JointBatch, name, counted(getattr(gornnt.JointBatch, name)))
    monkeypatch.setattr(revision, "_MOST_CELLS", 1000)
    aligner, samples = Aligner(tones.Listener(durations)), tones.say(" ".join(said))
    encoded = encoder.encode(aligner.model, [samples], lambda _: None)
    ((words, cost),) = aligner.align([aligner.utterance(samples, " ".join(text))], encoded, with_costs=True)
    assert sum(lattices) < 2_000_000  # for both the path and the loss, of 15 million cells each
    check_contract(words, " ".join(text), len(samples) / 16000)
    got, want = times(words), true_times(" ".join(said))
    # A word that borders on a wrong passage may take some of its sound.
    assert (got[:79], got[381:419], got[-39:]) == (want[:79], want[481:519], want[-39:])
    assert 1 < cost < 20


def test_a_long_stretch_that_matches_without_an_anchor_is_left_whole():
    # The pause puts every word far from where even steps would.
    said = "bad cafe " * 100 + " " * 600 + "bad cafe " * 100
    assert times(align(said, said)) == true_times(said)


def test_words_that_cannot_be_spelled_keep_their_place():
    said, text = "      bad        cafe gab", "1st bad 42 ☃ cafe — gab 42"
    with pytest.warns(UserWarning, match="cannot spell '1st', '42', '☃':") as caught:
        words = align(said, text)
    check_contract(words, text, len(tones.say(said)) / 16000)
    assert len(caught) == 1 and [round(word.confidence) for word in words] == [0, 1, 0, 0, 1, 1, 1, 0]
    assert words[5].end == words[6].start  # a dash goes with what follows
    assert times([words[1], words[4], words[6]]) == true_times(said)


def test_a_run_of_capitals_is_aligned_as_prose():
    speller = spelling.Speller(tones.Listener().tokens)
    assert speller.transcript("A BAD CAFE").labels == speller.transcript("A bad cafe").labels
    assert speller.transcript("a BBC cafe").labels != speller.transcript("a bbc cafe").labels


def test_a_script_without_spaces_has_a_word_for_each_token():
    def tokens(word):
        pieces = re.findall("東京|GPU|.", word)
        if "龘" in pieces:
            return None
        # As with SentencePiece's byte fallback.
        pieces = [
            p for piece in pieces for p in (["<0xE9>", "<0x83>", "<0xBD>"] if piece == "都" else [piece])
        ]
        return [spelling.Token(0, piece) for piece in ["▁", *pieces]]

    words = spelling.Speller(tokens).transcript("「東京」都のGPU龘龘だ。 new-york").words
    assert [(word.text, len(word.spoken), word.known) for word in words] == [
        ("「東京」", 1, True),
        ("都", 3, True),
        ("の", 1, True),
        ("GPU", 1, True),
        ("龘龘", 0, False),
        ("だ。", 1, True),
        ("new-york", 7, True),
    ]


@pytest.mark.filterwarnings("ignore:the model cannot spell")
def test_any_text_keeps_the_contract():
    draw = random.Random(0)
    alphabet = [*"abcABC  \n\r\t.,'’-—<>&\\ßİﬁ▁\0\u0301\u200d\u2028\ud800😀", "<blank>"]
    for _ in range(150):
        text = "a " + "".join(draw.choices(alphabet, k=draw.randint(0, 8)))
        text = " ".join(draw.sample(text.split(), len(text.split()))) if draw.random() < 0.5 else text
        check_contract(align("ab c ba cab a", text), text, 15 * tones.FRAME)


def test_silence_is_trimmed_from_a_words_edges_but_not_a_weak_sound():
    samples = tones.say("  aab  ")
    samples[4 * 1280 : 5 * 1280] *= 0.05  # as weak as a fricative
    samples += np.random.default_rng(0).normal(0, 0.002, len(samples)).astype(np.float32)
    loudness = silence.Loudness(samples, 16000)
    assert [loudness.trim(*span) for span in ((800, 5600), (2000, 3000), (50, 60))] == [
        (1600, 4000),
        (2000, 3000),
        (50, 60),
    ]


def test_words_that_share_a_frame_fit_in_the_recording():
    words = [spelling.Spelling("a", [u], True) for u in range(3)]
    assert timing.word_times(words, [1.0] * 3, [1, 1, 1], [0, 0, 4], 80, 81) == [(78, 79), (79, 80), (80, 81)]


@pytest.mark.parametrize(
    ("name", "rate", "channels"),
    [("a.wav", 8000, 1), ("a.flac", 44100, 6), ("a.mp3", 22050, 2), ("a.ogg", 48000, 2)],
)
def test_audio_formats(tmp_path, monkeypatch, name, rate, channels):
    said = " bad  cafe    gab " * 3
    file = tones.record(tmp_path / name, said, rate, channels)
    whole = audio.Recording(file).samples(16000)
    assert times(Aligner(tones.Listener()).words(whole, said, False)) == true_times(said)
    monkeypatch.setattr(audio, "_BLOCK", 5000)
    np.testing.assert_allclose(audio.Recording(file).samples(16000), whole, atol=1e-5)


def test_samples_in_any_usual_form():
    want = tones.say("bad")
    stereo = np.stack([want, want])
    pcm = (want * 32768).astype(np.int16)
    for given in want.tolist(), stereo, stereo.T.astype(float), torch.from_numpy(stereo), pcm:
        np.testing.assert_allclose(audio.from_array(given, 16000, 16000), want, atol=1e-4)
    assert len(audio.from_array(want, 8000, 16000)) == 2 * len(want)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    saved = tmp_path_factory.mktemp("model")
    tiny.save_with_processor(saved)
    return saved


def each_model(folder):
    processor = tiny.transformers.AutoProcessor.from_pretrained(folder)
    yield from ((tiny.model(name), processor) for name in tiny.MODELS)
    yield from ((tiny_nemo.model(kind, activation="tanh"), None) for kind in tiny_nemo.KINDS)


def test_each_model(folder, monkeypatch):
    monkeypatch.setattr(encoder, "KEPT_SECONDS", 0.8)
    monkeypatch.setattr(encoder, "CONTEXT_SECONDS", 0.16)
    samples, text = tones.say("bad cab dace " * 3), "Bad cab, dace"
    for model, processor in each_model(folder):
        before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        words = gornnt.align_words(model, samples, text, processor=processor, sampling_rate=16000)
        check_contract(words, text, len(samples) / 16000)
        assert words == gornnt.align_words(
            gornnt.patch(model), samples, text, processor=processor, sampling_rate=16000
        )
        assert model.training and model.encoder.training
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)

        # The pieces add up to the frames of the whole, and an utterance is the same in a batch as alone.
        aligner = Aligner(models.adapt(model, processor))
        encoded = encoder.encode(aligner.model, [samples, samples[:9000]], lambda _: None)
        with models.evaluating(model):
            assert len(encoded[0]) == len(aligner.model.encode([samples])[0])
        utterances = [aligner.utterance(samples, text), aligner.utterance(samples[:9000], "ab")]
        together, alone = (
            aligner.align(utterances, encoded, True)[1],
            aligner.align(utterances[1:], encoded[1:], True)[0],
        )
        assert times(together.words) == times(alone.words)
        assert together.cost_per_label == pytest.approx(alone.cost_per_label, rel=1e-4)


def test_without_floors_the_revision_has_the_cores_lattice(folder, monkeypatch):
    monkeypatch.setattr(revision, "_WRONG", 0)
    monkeypatch.setattr(revision, "_MISSING", 0)
    for model, processor in each_model(folder):
        transducer = models.adapt(model, processor)
        encoded = encoder.encode(transducer, [tones.say("bad cab dace")], lambda _: None)
        with models.evaluating(model):
            batch = transducer.joint_batch(encoded, [[3, 4, 3]])
            every_cell = torch.cartesian_prod(*map(torch.arange, (1, len(encoded[0]), 4)))
            arcs = cells.Scorer({str(label): label for label in range(5)}).arcs(batch, every_cell)
            scores = revision._with_floors(batch, arcs, torch.tensor(False)).unflatten(0, (-1, 4))
            torch.testing.assert_close(revision._best_path(batch, scores).scores, batch.align().scores)
            assert len(anchors._decode(transducer, batch, 0, encoded[0])) <= len(encoded[0])


def test_confidence_is_the_models_own_probability(folder):
    processor, samples = tiny.transformers.AutoProcessor.from_pretrained(folder), tones.say("bad cab")
    model = tiny.transformers.ParakeetForTDT.from_pretrained(folder)
    inputs = processor(samples, text="bad", sampling_rate=16000)
    frames = gornnt.joint_batch(model, **inputs).align().frames[0]
    probabilities = model(**inputs | {"labels": None}).logits[0, ..., : tiny.BLANK + 1].softmax(-1)
    want = min(probabilities[frames[u], u, inputs["labels"][0, u]].item() for u in (1, 2, 3))
    (word,) = gornnt.align_words(model, samples, "bad", sampling_rate=16000)
    assert word.confidence == pytest.approx(want, rel=1e-3)
    assert pickle.loads(pickle.dumps(word)) == word


def test_the_guides_python(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.save_with_processor("nvidia/parakeet-tdt-0.6b-v3")
    tones.record("talk.mp3", "bad cab " * 6)
    (tmp_path / "talk.txt").write_text("bad cab")
    names = {}
    for block in snippets("docs/guides/align.md", "python"):
        exec(block, names)
    assert [word.text for word in names["words"]] == ["bad", "cab"]


@pytest.mark.parametrize(
    ("samples", "text", "rate", "message"),
    [
        (tones.say("ab"), "ab", None, "need their sampling_rate"),
        (tones.say("ab"), "ab", -1, "must be positive"),
        (tones.say("ab")[:100], "ab", 16000, "under 0.1 s"),
        (tones.say("ab") * math.nan, "ab", 16000, "NaN"),
        (np.zeros((2, 2, 9000)), "ab", 16000, "one or two axes"),
        (tones.say("ab"), " \n", 16000, "text is empty"),
        (tones.say("ab"), "привет", 16000, "cannot spell any word"),
        (tones.say("ab"), "ab " * 20, 16000, "more text than the audio can hold"),
    ],
)
def test_bad_input(folder, samples, text, rate, message):
    with pytest.raises(ValueError, match=message):
        gornnt.align_words(folder, samples, text, sampling_rate=rate)


def test_a_recording_too_long_for_memory_is_refused_before_it_is_encoded(monkeypatch):
    monkeypatch.setattr(memory, "_memory", lambda _: 10_000_000)
    model = tones.Listener()
    with pytest.raises(ValueError, match="too long: its 802 frames and 600 labels need"):
        align("bad " * 200, "bad " * 200, model)
    assert model.batches == [[0.25]]


def test_a_monotonic_model_may_have_no_path():
    with pytest.raises(ValueError, match="more text than the audio can hold, with this model"):
        align("ab", "abcdefg", tones.Listener(durations=(1,)))


def test_importing_gornnt_loads_none_of_the_extra():
    extra = "transformers", "soundfile", "soxr", "regex", "pysubs2", "praatio", "matplotlib", "librosa"
    extra += ("rapidfuzz",)
    program = f"""
import sys
sys.modules.update(dict.fromkeys({extra}))
from gornnt._align.command import main
sys.exit(main(["a.wav", "a.txt"]))"""
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT / "python", capture_output=True, text=True
    )
    assert done.returncode == 1 and re.fullmatch(r"gornnt-align: .* the align extra .*\n", done.stderr)
