"""The reductions and the options of a patched model of transformers, by each way of giving them."""

import functools
import types

import gornnt
import pytest
import tiny_transformers as tiny
import torch
from compare import (
    assert_same_step,
    step,
    twins,
)
from own_forwards import own_step, with_forward, with_targets
from tiny_transformers import transformers


@pytest.mark.parametrize("name", ["ParakeetForTDT", "ParakeetForRNNT"])
@pytest.mark.parametrize("reduction", ["mean_volume", "mean_batch", "mean", "sum", "none"])
def test_reductions_and_sigma(name, reduction):
    assert_same_step(*twins(tiny.model, name), functools.partial(tiny.loss, reduction=reduction, sigma=0.1))


def test_options_bound_to_the_loss_function():
    def build():
        model = tiny.model()
        model.loss_function = functools.partial(model.loss_function, sigma=0.1, reduction="sum")
        return model

    assert_same_step(*twins(build), tiny.loss)


@pytest.mark.parametrize("name", tiny.MODELS)
@pytest.mark.parametrize("reduction", ["mean", "mean_volume"])
@pytest.mark.parametrize("width", [4, 0])
def test_empty_transcripts_count_as_one_label(name, reduction, width):
    model, batch = gornnt.patch(tiny.model(name).eval()), tiny.batch()
    padding = tiny.BLANK if name == "ParakeetForRNNT" else tiny.PAD
    batch["labels"] = torch.full((3, width), padding)
    batch["decoder_input_ids"] = batch["decoder_input_ids"][:, : width + 1]
    costs = model(**batch, reduction="none").loss
    loss, grads = step(model, lambda model, _: model(**batch, reduction=reduction).loss)
    torch.testing.assert_close(loss, costs.mean() if reduction == "mean" else costs.sum())
    assert all(grad.isfinite().all() for grad in grads.values())


def test_options_reach_the_loss():
    model, batch = tiny.model(durations=[4]), tiny.batch()
    assert gornnt.patch(model)(**batch).loss == torch.inf
    assert gornnt.patch(model, zero_infinity=True)(**batch).loss.isfinite()


def test_options_that_reach_the_loss_hold_for_that_call_alone():
    def forward(self, **inputs):
        return torch.stack(
            [own_step(self, inputs, **options) for options in ({}, {"delay_penalty": 0.0}, {})]
        )

    stock, patched = (model.eval() for model in with_forward(forward))
    first, second, third = with_targets(gornnt.patch(patched, delay_penalty=0.5), 0)
    torch.testing.assert_close(second, with_targets(stock, 0)[0])
    assert first == third != second


WINDOWS = torch.tensor([[0, 3], [1, 4], [1, 5], [2, 5]]).expand(3, 4, 2)


@pytest.mark.filterwarnings("ignore:.*cannot be fused")
@pytest.mark.parametrize(
    "option",
    [{"delay_penalty": 0.3}, {"fastemit_lambda": 0.3}, {"clamp": 0.01}, {"windows": WINDOWS}],
    ids=lambda option: [*option][0],
)
@pytest.mark.parametrize(
    "way",
    [
        "patch",
        "call",
        "partial",
        "subclass",
        "wrapper",
        "forward of its own",
        "call with a hook",
        "call of a wrapped loss",
    ],
)
def test_the_options_of_the_loss(option, way):
    if way == "patch" and "windows" in option:
        with pytest.raises(TypeError, match="unexpected keyword argument 'windows'"):
            gornnt.patch(tiny.model(), **option)
        return

    def reference(model, seed):
        batch = tiny.batch(seed)
        labels = batch.pop("labels")
        lengths = (
            model._get_output_attention_mask(batch["attention_mask"]).sum(-1),
            (labels != tiny.PAD).sum(-1),
        )
        return gornnt.tdt_loss(model(**batch).logits, labels, *lengths, durations=[0, 1, 2], **option)

    class Passing(transformers.ParakeetForTDT):
        def forward(self, **inputs):
            return super().forward(**inputs, **option)

    class Renaming(transformers.ParakeetForTDT):
        def forward(self, **inputs):
            return types.SimpleNamespace(
                loss=own_step(self, inputs | {"targets": inputs["labels"]}, **option)
            )

    stock, patched = twins(tiny.model)
    function = gornnt.unpatch(patched).loss_function
    if way == "partial":
        patched.loss_function = functools.partial(function, **option)
    elif way == "wrapper":
        patched.loss_function = lambda **given: function(**given, **option)
    elif way == "forward of its own":
        patched.__class__ = Renaming
    elif way == "subclass":
        patched.__class__ = Passing
    elif way == "call with a hook":
        patched.joint.register_forward_hook(lambda *_: None)
    elif way == "call of a wrapped loss":
        patched.loss_function = lambda **given: function(**given)
    gornnt.patch(patched, **(option if way == "patch" else {}))
    passed = option if way.startswith("call") else {}
    assert_same_step(
        stock, patched, reference, functools.partial(tiny.loss, reduction="mean_batch", **passed)
    )


def test_a_subclass_of_nemotron_passes_its_reduction():
    class Summing(transformers.NemotronAsrStreamingForRNNT):
        def forward(self, **inputs):
            return super().forward(**inputs, reduction="sum")

    plain, summing = twins(tiny.model, "NemotronAsrStreamingForRNNT")
    gornnt.unpatch(summing).__class__ = Summing
    assert_same_step(
        gornnt.patch(plain), gornnt.patch(summing), functools.partial(tiny.loss, reduction="sum"), tiny.loss
    )


@pytest.mark.filterwarnings("ignore:.*cannot be fused")
def test_an_option_that_the_users_loss_would_ignore_is_refused():
    model = tiny.model()
    model.loss_function = lambda token_logits, **_: token_logits.square().mean()
    with pytest.raises(
        TypeError, match="delay_penalty was given, but the model's loss is not the framework's"
    ):
        tiny.loss(gornnt.patch(model, delay_penalty=0.1), 0)
    with pytest.raises(TypeError, match="clamp is 'one'"):
        gornnt.patch(model, clamp="one")
