import functools
import sys

import pytest
import torch
from batches import snippets
from compare import assert_same_step, assert_same_training, with_lora
from gornnt.speechbrain import TransducerJointLoss, transducer_loss
from tools import module

speechbrain = module("speechbrain")
from speechbrain.nnet import losses  # noqa: E402
from speechbrain.nnet.linear import Linear  # noqa: E402
from speechbrain.nnet.transducer.transducer_joint import Transducer_joint  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*tiled")


@pytest.fixture(autouse=True)
def _quick_turns():
    """The simulated kernels' threads spin on locks."""
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


class Recipe(torch.nn.Module):
    def __init__(self, nonlinearity=torch.nn.GELU, joint="sum", **options):
        super().__init__()
        torch.manual_seed(0)
        self.enc, self.dec = Linear(6, input_size=4), torch.nn.Embedding(7, 6)
        network = Linear(6, input_size=12) if joint == "concat" else None
        self.joint, self.linear = (
            Transducer_joint(network, joint, nonlinearity),
            Linear(7, input_size=6, bias=False),
        )
        self.options = options

    def inputs(self, seed):
        torch.manual_seed(seed)
        features, tokens = torch.randn(2, 3, 4), torch.randint(1, 7, (2, 2))
        lengths = torch.tensor([1.0, 0.67]), torch.tensor([0.5, 1.0])
        return self.enc(features), self.dec(torch.nn.functional.pad(tokens, (1, 0))), tokens, *lengths

    def unfused(self, seed, loss=losses.transducer_loss):
        x, h, *rest = self.inputs(seed)
        return loss(self.linear(self.joint(x.unsqueeze(2), h.unsqueeze(1))), *rest, 0, **self.options)

    def stand_in(self, seed):
        return self.unfused(seed, transducer_loss)

    def fused(self, seed):
        return TransducerJointLoss(self.joint, self.linear, 0, **self.options)(*self.inputs(seed))


both = pytest.mark.parametrize("ours", [Recipe.stand_in, Recipe.fused])


@both
def test_training(ours):
    assert_same_training(Recipe(), Recipe(), Recipe.unfused, ours)


@both
@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_reductions(ours, reduction):
    def weighted(loss):
        return lambda model, seed: loss(model, seed) * torch.tensor([0.5, 2.0])

    models = Recipe(reduction=reduction), Recipe(reduction=reduction)
    assert_same_step(*models, weighted(Recipe.unfused), weighted(ours))


@both
def test_use_torchaudio(ours):
    def release_1_0(logits, targets, input_lens, target_lens, blank):
        import torchaudio

        lengths = (input_lens * logits.shape[1]).round().int(), (target_lens * targets.shape[1]).round().int()
        return torchaudio.functional.rnnt_loss(logits, targets.int(), *lengths, blank)

    assert_same_step(
        Recipe(), Recipe(use_torchaudio=True), functools.partial(Recipe.unfused, loss=release_1_0), ours
    )


@pytest.mark.parametrize(
    ("options", "route"),
    [
        ({"nonlinearity": torch.nn.LeakyReLU}, "fused"),
        ({"nonlinearity": functools.partial(torch.nn.GELU, "tanh")}, "fused"),
        ({"nonlinearity": torch.nn.PReLU}, "tiled"),
        ({"joint": "concat"}, "tiled"),
    ],
)
def test_joints(options, route, routes):
    assert_same_step(Recipe(**options), Recipe(**options), Recipe.unfused, Recipe.fused)
    assert routes == {route}


@pytest.mark.filterwarnings("error:.*tiled")
def test_lora_on_the_output_layer(routes):
    models = (with_lora(Recipe(), "linear.w") for _ in range(2))
    assert_same_training(*models, Recipe.unfused, Recipe.fused)
    assert routes == {"fused"}


def test_bad_input():
    recipe = Recipe()
    x, h, tokens, input_lens, target_lens = recipe.inputs(0)
    loss = TransducerJointLoss(recipe.joint, recipe.linear, 0)
    with pytest.raises(RuntimeError, match="input_lens is torch.int64, but must hold fractions"):
        loss(x, h, tokens, torch.tensor([3, 2]), target_lens)
    with pytest.raises(RuntimeError, match=r"\(2, 3, 1, 6\) and \(2, 1, 3, 6\), but must be"):
        loss(x.unsqueeze(2), h.unsqueeze(1), tokens, input_lens, target_lens)
    with pytest.raises(ValueError, match="'batchmean', but must be"):
        Recipe(reduction="batchmean").fused(0)


def test_the_manual(routes):
    from hyperpyyaml import load_hyperpyyaml

    stand_in, fused = snippets("docs/frameworks/speechbrain.md", "yaml")
    recipe = """
blank_index: 0
Tjoint: !new:speechbrain.nnet.transducer.transducer_joint.Transducer_joint
transducer_lin: !new:speechbrain.nnet.linear.Linear {input_size: 6, n_neurons: 7}
"""
    hparams = load_hyperpyyaml(recipe + stand_in + fused)
    brain = speechbrain.Brain(hparams["modules"], hparams=hparams, run_opts={"device": "cpu"})
    x, h, tokens, wav_lens, token_lens = Recipe().inputs(0)
    names = dict(self=brain, x=x, h=h, tokens=tokens, wav_lens=wav_lens, token_lens=token_lens)
    for block in snippets("docs/frameworks/speechbrain.md", "python"):
        exec(block, names)

    logits = hparams["transducer_lin"](hparams["Tjoint"](x.unsqueeze(2), h.unsqueeze(1)))
    want = losses.transducer_loss(logits, tokens, wav_lens, token_lens, 0)
    torch.testing.assert_close(names["loss_transducer"], want)
    torch.testing.assert_close(hparams["transducer_cost"](logits, tokens, wav_lens, token_lens), want)
    assert routes == {"fused"}
