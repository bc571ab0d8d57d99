import tarfile

import gornnt
import pytest
import tiny_nemo as tiny
import torch
from compare import assert_same_step, assert_same_training, run_page, step, twins, with_lora

pytestmark = pytest.mark.filterwarnings("ignore:.*cannot be fused")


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


@pytest.mark.filterwarnings("error:.*cannot be fused")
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


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (
            lambda: tiny.model(
                fuse=True, joint={"_target_": f"{tiny.MODULES}.SampledRNNTJoint", "n_samples": 3}
            ),
            "Sampled",
        ),
        (lambda: with_adapter({"l2_lambda": 0.1}), "'extra' has l2_lambda"),
        (lambda: with_adapter({"stochastic_depth": 0.5}), "'extra' has stochastic_depth"),
    ],
    ids=["sampled", "l2_lambda", "stochastic_depth"],
)
def test_a_joint_that_acts_on_the_whole_batch_runs_its_own_code(build, cause, routes):
    with pytest.warns(UserWarning, match=cause):
        assert_same_step(*pair(build), tiny.loss)
    assert routes <= {"stored"}


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "mean_volume"])
def test_empty_transcripts_count_as_one_label(reduction, fuse, monkeypatch):
    audio, frames, labels, _ = tiny.batch()
    monkeypatch.setattr(tiny, "batch", lambda seed: (audio, frames, labels, torch.zeros(3, dtype=torch.long)))
    model = gornnt.patch(tiny.model(fuse=fuse, reduction=reduction).eval())
    costs = gornnt.joint_batch(model, *tiny.batch(0)).loss("none")
    loss, grads = step(model, tiny.loss)
    torch.testing.assert_close(loss, costs.mean() if reduction == "mean" else costs.sum())
    assert all(grad.isfinite().all() for grad in grads.values())


def test_a_tdt_head_of_another_width_is_refused():
    model = gornnt.patch(tiny.model("tdt"))
    model.joint.joint_net[-1] = torch.nn.Linear(10, 12)
    with pytest.raises(RuntimeError, match="has 12 outputs, but .* needs 10"):
        tiny.loss(model, 0)


def test_the_patchs_options_replace_the_configured_ones():
    torch.manual_seed(0)
    patched = gornnt.patch(tiny.model(fastemit_lambda=0.5), fastemit_lambda=0.1)
    assert_same_step(pair(fastemit_lambda=0.1)[0], patched, tiny.loss)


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
