import functools
import tarfile

import gornnt
import pytest
import tiny_nemo as tiny
import torch
from compare import assert_same_step, assert_same_training, run_page, twins, with_lora

pytestmark = pytest.mark.filterwarnings("ignore:.*tiled")


def pair(build=tiny.model, **options):
    stock, patched = twins(build, **options)
    return tiny.on_the_cpu(stock), patched


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize("kind", tiny.KINDS)
def test_training(kind, fuse, routes):
    options = {"sigma": 0.05} if kind in ("tdt", "multiblank") else {}
    assert_same_training(*pair(kind=kind, fuse=fuse, **options), tiny.loss)
    assert routes == {"tiled" if kind == "hat" else "fused"}


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize(
    ("options", "route"),
    [
        *(({"reduction": name}, "fused") for name in ("mean", "sum", "mean_volume", None)),
        *(({"activation": name}, "fused") for name in ("tanh", "sigmoid")),
        ({"fastemit_lambda": 0.3}, "fused"),
        ({"kind": "hat", "activation": "tanh"}, "fused"),
        ({"kind": "hat", "activation": "tanh", "fastemit_lambda": 0.3}, "fused"),
        # On the CPU NeMo clamps after the reduction, unlike its GPU kernel and us. In a sum they agree.
        ({"clamp": 0.1, "reduction": "sum", "joint": {"log_softmax": False}}, "fused"),
        ({"clamp": 0.1, "reduction": "sum", "joint": {"log_softmax": True}}, "tiled"),
    ],
    ids=str,
)
def test_options(options, route, fuse, routes):
    assert_same_step(*pair(fuse=fuse, **options), tiny.loss)
    assert routes == {route}


@pytest.mark.parametrize("kind", ["rnnt", "tdt", "hat"])
@pytest.mark.parametrize("log_softmax", [None, False, True])
def test_temperature(kind, log_softmax, routes):
    models = pair(kind=kind, activation="tanh", joint={"log_softmax": log_softmax})
    for model in models:
        model.joint.temperature = 0.5
    assert_same_step(*models, tiny.loss)
    assert routes == {"fused"}


def test_omega():
    """At 1, the regular loss of TDT's token entries."""
    stock, patched = twins(tiny.model, kind="tdt", omega=1.0)
    regular = tiny.losses.rnnt_pytorch.RNNTLossPytorch(len(tiny.LETTERS), None)
    stock.loss._loss.forward = lambda acts, **indices: regular.forward(acts[..., :-3], **indices)
    assert_same_step(stock, patched, tiny.loss)


def test_dropout_acts_only_in_training(routes):
    stock, patched = pair(dropout=0.5)
    dropped = tiny.loss(patched, 0)
    for model in stock, patched:
        model.joint.eval()
    assert not torch.isclose(dropped, tiny.loss(patched, 0))
    assert_same_step(stock, patched, tiny.loss)
    assert routes == {"fused"}


def with_adapter(strategy=(), **options):
    from nemo.collections.common.parts.adapter_modules import LinearAdapterConfig
    from nemo.core.classes.mixins.adapter_mixin_strategies import ResidualAddAdapterStrategyConfig

    model = tiny.model(**options)
    strategy = ResidualAddAdapterStrategyConfig(**dict(strategy))
    model.add_adapter("joint:extra", LinearAdapterConfig(in_features=10, dim=4, adapter_strategy=strategy))
    for parameter in model.joint.adapter_layer.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return model


def test_adapters(routes):
    models = pair(with_adapter)
    assert_same_training(*models, tiny.loss)
    assert routes == {"tiled"}
    for model in models:
        model.set_enabled_adapters(enabled=False)
    routes.clear()
    assert_same_step(*models, tiny.loss)
    assert routes == {"fused"}


@pytest.mark.parametrize("build", [tiny.model, with_adapter])
def test_masking_of_the_predictor(build):
    assert_same_step(*pair(build, joint={"masking_prob": 0.5}), tiny.loss)


@pytest.mark.filterwarnings("error:.*tiled")
def test_lora_on_the_output_layer(routes):
    assert_same_training(*pair(lambda: with_lora(tiny.model(), "joint_net.1").requires_grad_()), tiny.loss)
    assert routes == {"fused"}


@pytest.mark.parametrize("kind", ["rnnt", "tdt"])
@pytest.mark.parametrize("fuse", [False, True])
def test_change_vocabulary(kind, fuse, routes):
    models = twins(tiny.model, kind=kind, fuse=fuse, reduction="sum")
    for model in models:
        torch.manual_seed(1)
        model.change_vocabulary(list(" abcdefgh"))
    assert_same_step(tiny.on_the_cpu(models[0]), models[1], tiny.loss)
    assert routes == {"fused"}


@pytest.mark.parametrize("kind", ["rnnt", "hybrid"])
@pytest.mark.parametrize("fuse", [False, True])
def test_validation_and_logged_error_rates(kind, fuse, routes):
    models = pair(kind=kind, fuse=fuse)
    want, got = (tiny.run(model, "training_step", log_every_n_steps=1) for model in models)
    assert "training_batch_wer" in want[1]
    torch.testing.assert_close(got, want)
    for compute_eval_loss in True, False:
        routes.clear()
        for model in models:
            model.eval().compute_eval_loss = compute_eval_loss
        with torch.inference_mode():
            want, got = (tiny.run(model, "validation_pass") for model in models)
        assert ("val_loss" in want[0]) == compute_eval_loss == bool(routes)
        torch.testing.assert_close(got, want)


def test_what_cannot_be_followed_is_refused(monkeypatch):
    def refused(model, reason):
        with pytest.raises(TypeError, match=f"(?s){reason}.*EncDecRNNTModel"):
            gornnt.patch(model)

    refused(
        tiny.model(fuse=True, joint={"_target_": f"{tiny.MODULES}.SampledRNNTJoint", "n_samples": 3}),
        "Sampled",
    )
    refused(with_adapter({"l2_lambda": 0.1}), "'extra' has l2_lambda")
    refused(with_adapter({"stochastic_depth": 0.1}), "'extra' has stochastic_depth")
    model = tiny.model()
    model.loss._loss = torch.nn.CTCLoss()
    refused(model, "CTCLoss, is not a known one")
    model = tiny.model()
    model.joint.register_forward_hook(lambda module, inputs, logits: 2 * logits)
    refused(model, "has hooks")
    model = tiny.model()
    model.loss.register_forward_hook(lambda module, inputs, loss: loss / 2)
    refused(model, "loss has hooks")

    model = tiny.model()
    joint, before = type(model.joint), type(model.joint).joint_after_projection
    changed = functools.wraps(before)(lambda self, f, g: before(self, f, 2 * g))
    monkeypatch.setattr(joint, "joint_after_projection", changed)
    refused(model, "does not compute what it used to")


def test_the_manual(tmp_path, monkeypatch, routes):
    monkeypatch.chdir(tmp_path)
    model = tiny.model("tdt", fuse=True)
    model.save_to("model.nemo")
    batches = torch.utils.data.DataLoader([tiny.batch(0), tiny.batch(1)], batch_size=None)
    names = run_page("docs/frameworks/nemo.md", train_loader=batches, validation_loader=batches)
    patched = names["model"]
    assert routes == {"fused"}
    assert not patched.joint.enc.weight.equal(model.joint.enc.weight)

    # NeMo's models cannot be pickled whole, patched or not.
    names["trainer"].save_checkpoint("last.ckpt")
    assert b"gornnt" not in (tmp_path / "last.ckpt").read_bytes()
    assert torch.load("last.ckpt", weights_only=False)["state_dict"].keys() == model.state_dict().keys()
    with tarfile.open("tuned.nemo") as archive:
        assert not any(b"gornnt" in archive.extractfile(m).read() for m in archive if m.isfile())
    loaded = tiny.models.ASRModel.restore_from("tuned.nemo")
    assert type(loaded) is tiny.models.EncDecRNNTModel
    torch.testing.assert_close(loaded.state_dict(), patched.state_dict(), rtol=0, atol=0)
    audio = list(tiny.batch()[0].numpy())
    texts = [[h.text for h in m.transcribe(audio, verbose=False)] for m in (loaded, patched)]
    assert texts[0] == texts[1]
