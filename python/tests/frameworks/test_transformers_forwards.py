"""Subclasses and loss functions of a user's that call the joint and the loss in their own way."""

import functools

import gornnt
import pytest
import tiny_transformers as tiny
import torch
from compare import (
    assert_same_step,
    twins,
    with_lora,
)
from own_forwards import own_step, with_forward, with_targets
from tiny_transformers import transformers


def test_a_forward_whose_labels_have_another_name(routes):
    stock, patched = with_forward(lambda self, **inputs: own_step(self, inputs))
    assert_same_step(stock, patched, with_targets)
    assert routes == {"fused"}
    plain = with_targets(patched.eval(), 0)
    assert with_targets(gornnt.patch(patched, delay_penalty=0.5), 0) != plain


@pytest.mark.filterwarnings("ignore:.*cannot be fused")
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_the_joint_and_the_loss(reentrant):
    around = functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=reentrant)
    stock, patched = with_forward(lambda self, **inputs: own_step(self, inputs, around, reduction="mean"))
    assert_same_step(stock, patched, with_targets)
    with pytest.raises(RuntimeError, match="a transcript is empty, and in a checkpoint"):
        patched(**tiny.batch() | {"labels": None, "targets": torch.full((3, 4), tiny.PAD)})
    with pytest.raises(TypeError, match="delay_penalty was given, but the model's loss runs in a checkpoint"):
        with_targets(gornnt.patch(patched, delay_penalty=0.5), 0)


@pytest.mark.filterwarnings("ignore:.*cannot be fused")
@pytest.mark.parametrize("activation", ["relu", "mish"])
def test_a_teachers_logits_are_those_of_their_own_time(activation):
    def forward(self, **inputs):
        self.joint.head.enable_adapters(False)
        with torch.no_grad():
            teacher = transformers.ParakeetForTDT.forward(self, **inputs).logits
        self.joint.head.enable_adapters(True)
        output = transformers.ParakeetForTDT.forward(self, **inputs)
        output.loss = output.loss + 10 * (output.logits - teacher).square().mean()
        return output

    assert_same_step(*(with_lora(m, "head") for m in with_forward(forward, hidden_act=activation)), tiny.loss)


@pytest.mark.filterwarnings("ignore:.*cannot be fused")
@pytest.mark.parametrize("activation", ["relu", "mish"])
@pytest.mark.parametrize(
    "mode",
    [torch.no_grad, functools.partial(torch.autocast, "cpu", torch.bfloat16)],
    ids=["no_grad", "autocast"],
)
def test_a_loss_that_is_called_in_another_mode_than_the_joint(activation, mode):
    def build():
        model = tiny.model(hidden_act=activation)
        stock = model.loss_function

        def weighted_by_itself(**given):
            with mode():
                weight = stock(**given)
            return weight * stock(**given)

        model.loss_function = weighted_by_itself
        return model

    assert_same_step(*twins(build), tiny.loss)


def test_a_hook_on_the_logits_after_the_loss_is_refused():
    def forward(self, **inputs):
        transformers.ParakeetForTDT.forward(self, **inputs).logits.register_hook(torch.sign)

    with pytest.raises(RuntimeError, match="register_hook came after a patched model had computed its loss"):
        tiny.loss(with_forward(forward)[1], 0)


def test_a_joint_that_is_swapped_and_put_back_within_a_step():
    def forward(self, **inputs):
        joint, self.joint = self.joint, torch.nn.Identity()
        self.joint = joint
        return transformers.ParakeetForTDT.forward(self, **inputs)

    stock, patched = with_forward(forward)
    assert_same_step(stock, patched, tiny.loss)
    assert type(patched.joint) is type(stock.joint)
