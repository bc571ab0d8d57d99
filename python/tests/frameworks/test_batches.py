"""joint_batch gives each framework's own costs, gradients and alignments, patched or not."""

import functools

import gornnt
import pytest
import tiny_espnet
import tiny_nemo
import tiny_transformers
import torch
from compare import assert_same_step, twins, with_lora

pytestmark = pytest.mark.filterwarnings("error:.*cannot be fused")


def parakeet(name, **options):
    pad = tiny_transformers.BLANK if name == "ParakeetForRNNT" else tiny_transformers.PAD
    return (
        lambda: tiny_transformers.model(name, **options),
        functools.partial(tiny_transformers.loss, reduction="mean_batch"),
        lambda model, seed: gornnt.joint_batch(model, **tiny_transformers.batch(seed, pad)),
    )


def nemo(kind, **options):
    return (
        lambda: tiny_nemo.on_the_cpu(tiny_nemo.model(kind, **options)),
        tiny_nemo.loss,
        lambda model, seed: gornnt.joint_batch(model, *tiny_nemo.batch(seed)),
    )


def espnet(kind, **options):
    def build():
        model = tiny_espnet.model(kind, **options)
        model.criterion_transducer = tiny_espnet.RNNTLoss()
        return model

    return build, tiny_espnet.loss, lambda model, seed: gornnt.joint_batch(model, *tiny_espnet.batch(seed))


CASES = {
    "TDT": parakeet("ParakeetForTDT"),
    "RNN-T": parakeet("ParakeetForRNNT", hidden_act="gelu"),
    "NeMo TDT": nemo("tdt", sigma=0.05, fuse=True),
    "NeMo multi-blank": nemo("multiblank"),
    "NeMo HAT": nemo("hat", activation="tanh"),
    "ESPnet ASR": espnet("asr", ctc_weight=0.0),
    "ESPnet transducer": espnet("transducer"),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("is_patched", [False, True])
def test_the_loss_is_the_models(name, is_patched):
    build, loss, batch = CASES[name]
    stock, model = twins(build)
    model = gornnt.patch(model, delay_penalty=0.5) if is_patched else gornnt.unpatch(model)
    before = type(model), set(vars(model))
    assert_same_step(stock, model, lambda m, seed: loss(m, seed).sum(), lambda m, seed: batch(m, seed).loss())
    assert (type(model), set(vars(model))) == before


def test_the_record_and_its_alignment():
    model, inputs = with_lora(tiny_transformers.model(), "head", lora_dropout=0.3), tiny_transformers.batch()
    model.encoder.eval()
    with torch.inference_mode():
        batch = gornnt.joint_batch(model, **inputs)
        logits = model.eval()(**inputs | {"labels": None}).logits
    assert (batch.activation, batch.blank, batch.durations) == ("relu", tiny_transformers.BLANK, [0, 1, 2])
    assert batch.adapter_dropout == 0.3  # which alignment leaves out
    indices = batch.targets, batch.logit_lengths, batch.target_lengths
    got, want = batch.align(), gornnt.align(logits, *indices, durations=[0, 1, 2])
    torch.testing.assert_close(*([*a, a.durations, a.log_probs] for a in (got, want)))


@pytest.mark.parametrize("name", ["NeMo TDT", "ESPnet ASR", "ESPnet transducer"])
def test_one_recording_with_several_transcripts(name):
    model = CASES[name][0]().eval()
    audio, lengths, *text = (tiny_nemo if "NeMo" in name else tiny_espnet).batch()
    got = gornnt.joint_batch(model, audio[:1], lengths[:1], *text).loss("none")
    repeated = audio[[0, 0, 0]], lengths[[0, 0, 0]]
    torch.testing.assert_close(got, gornnt.joint_batch(model, *repeated, *text).loss("none"))


def test_a_wrapped_loss_passes_its_options():
    model = tiny_transformers.model()
    stock = model.loss_function
    model.loss_function = lambda **given: 0.3 * stock(**given, sigma=0.1)
    assert CASES["TDT"][2](model, 0).sigma == 0.1


def test_what_has_no_batch_is_named():
    def refused(model, cause, *args, **inputs):
        stock = type(model)
        with pytest.raises(TypeError, match=cause):
            gornnt.joint_batch(model, *args, **inputs)
        assert type(model) is stock

    inputs, hooked = tiny_transformers.batch(), tiny_transformers.model()
    hooked.joint.head.register_forward_hook(lambda *_: None)
    refused(hooked, "Linear has hooks, so it cannot be fused", **inputs)
    refused(tiny_transformers.model(hidden_act="mish"), "activation, Mish.*cannot be fused", **inputs)
    refused(tiny_transformers.model(), "needs the labels", **inputs | {"labels": None})
    refused(tiny_nemo.model("hat"), "blank head.*cannot be fused", *tiny_nemo.batch())
    refused(torch.nn.ModuleList([hooked, tiny_transformers.model()]), "holds 2 transducers", **inputs)
    refused(torch.nn.ReLU(), "ReLU is not a known transducer")
