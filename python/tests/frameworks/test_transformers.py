"""A patched model of transformers: its routes, its outputs, and what stays as it was."""

import copy
import inspect

import gornnt
import pytest
import tiny_transformers as tiny
import torch
from batches import snippets
from compare import (
    assert_same_gradients,
    assert_same_step,
    assert_same_training,
    assert_saved_as_stock,
    run_page,
    step,
    twins,
    with_lora,
)
from tiny_transformers import transformers


def parakeets_loss(logits, labels, encoder_outputs):
    from transformers.loss.loss_rnnt import rnnt_loss

    return rnnt_loss(
        logits, labels, encoder_outputs.attention_mask.sum(-1), (labels != tiny.PAD).sum(-1), tiny.BLANK
    )


def nemotron_loss(model, seed):
    """Stock Nemotron models have no transducer loss, so the reference is Parakeet's, on their logits."""
    batch = tiny.batch(seed)
    labels = batch.pop("labels")
    encoded = model.get_audio_features(batch["input_features"], batch["attention_mask"])
    logits = model(encoder_outputs=encoded, decoder_input_ids=batch["decoder_input_ids"]).logits
    return parakeets_loss(logits[:, : encoded.attention_mask.sum(-1).max()], labels, encoded)


@pytest.mark.parametrize("name", tiny.MODELS)
def test_training(name, routes):
    reference = nemotron_loss if name.startswith("Nemotron") else tiny.loss
    assert_same_training(*twins(tiny.model, name), reference, tiny.loss)
    assert routes == {"fused"}


@pytest.mark.filterwarnings("ignore:.*cannot be fused")
@pytest.mark.parametrize(
    ("activation", "route"),
    [
        *((name, "fused") for name in "tanh sigmoid gelu gelu_new gelu_pytorch_tanh silu swish".split()),
        *((name, "fused") for name in ("leaky_relu", "linear")),
        *((name, "tiled") for name in ("mish", "prelu", "relu6")),
    ],
)
def test_activations(activation, route, routes):
    assert_same_step(*twins(tiny.model, "ParakeetForRNNT", hidden_act=activation), tiny.loss)
    assert routes == {route}


@pytest.mark.filterwarnings("error:.*cannot be fused")
def test_lora_on_the_output_layer(routes):
    import peft

    def build():
        config = peft.LoraConfig(r=2, target_modules=["head", "q_proj"], init_lora_weights=False)
        return peft.get_peft_model(tiny.model(), config)

    assert_same_training(*twins(build), tiny.loss)
    assert routes == {"fused"}


def test_lora_added_after_the_patch():
    models = twins(tiny.model)
    for model in models:
        with_lora(model, "head")
    assert_same_step(*models, tiny.loss)


@pytest.mark.filterwarnings("error:.*cannot be fused")
@pytest.mark.parametrize("use_dora", [False, True])
def test_lora_with_dropout_is_fused(use_dora, routes):
    """A probability that rounds to 0 shows the weights, and one of 1 that only the adapter is dropped."""

    def build(probability):
        return with_lora(tiny.model(), "head", lora_dropout=probability, use_dora=use_dora).requires_grad_()

    for probability in 1e-9, 1.0:
        assert_same_step(*twins(build, probability), tiny.loss)
    model = gornnt.patch(with_lora(tiny.model(), "head", lora_dropout=0.5, use_dora=use_dora))
    model.encoder.eval()
    batch = tiny.batch()
    assert len({float(model(**batch).loss.detach()) for _ in range(3)}) == 3
    assert routes == {"fused"}


def test_gradient_checkpointing(routes):
    stock, patched = twins(tiny.model)
    patched.gradient_checkpointing_enable()
    assert_same_step(stock, patched, tiny.loss)
    assert routes == {"fused"}


@pytest.mark.usefixtures("without_onednn")
def test_autocast():
    def loss(model, seed):
        with torch.autocast("cpu", torch.bfloat16):
            return tiny.loss(model, seed)

    want, got = (step(model, loss) for model in twins(tiny.model, hidden_act="tanh"))
    torch.testing.assert_close(got[0], want[0], rtol=2**-7, atol=0)
    assert_same_gradients(got[1], want[1], tolerance=2**-4)


def test_compile(routes):
    stock, patched = twins(tiny.model, "ParakeetForRNNT")
    patched.encoder.forward = torch.compiler.disable(patched.encoder.forward)  # for the test's time
    patched.compile(backend="eager")
    assert_same_step(stock, patched, tiny.loss)
    assert routes == {"fused"}


def test_a_joint_of_the_users_own(routes):
    def build():
        model = tiny.model()

        class Gated(type(model.joint)):
            def forward(self, decoder_hidden_states, encoder_hidden_states):
                return self.head(decoder_hidden_states.sigmoid() * encoder_hidden_states)

        model.joint = Gated(model.config)
        return model

    with pytest.warns(UserWarning, match="Gated has a forward of its own"):
        assert_same_step(*twins(build), tiny.loss)
    assert routes == {"tiled"}


def test_outputs():
    stock, patched = (model.eval() for model in twins(tiny.model))
    batch = tiny.batch()
    want, got = stock(**batch), patched(**batch)
    assert type(got) is type(want) and got.logits is None
    assert list(got) == [key for key in want if key != "logits"]
    torch.testing.assert_close(patched(**batch, return_dict=False), got.to_tuple())
    torch.testing.assert_close(patched(**batch, return_logits=True), want)
    positional = *list(batch.values())[:3], None, None, None, batch["labels"]
    torch.testing.assert_close(patched(*positional), got)
    torch.testing.assert_close(gornnt.patch(patched, return_logits=True)(**batch), want)
    with pytest.raises(ValueError, match="'avg', but must be one of mean_volume"):
        patched(**batch, reduction="avg")


def test_decoding_and_export_are_untouched(routes):
    stock, patched = (model.eval() for model in twins(tiny.model))
    batch = tiny.batch()
    del batch["labels"]
    inputs = {name: batch[name] for name in ("input_features", "attention_mask")}
    assert patched.generate(**inputs).sequences.equal(stock.generate(**inputs).sequences)
    assert patched(**batch).logits.equal(stock(**batch).logits)
    exported = torch.export.export(patched, (), batch | {"return_dict": False})
    assert "gornnt" not in str(exported.graph) and routes == set()
    torch.testing.assert_close(exported.module()(**batch, return_dict=False), stock(**batch).to_tuple())
    assert inspect.signature(patched.forward) == inspect.signature(stock.forward)


def test_checkpoints_load_without_this_package(tmp_path):
    stock, patched = twins(tiny.model)
    stock.save_pretrained(tmp_path / "stock")
    patched.save_pretrained(tmp_path / "patched")
    assert {p.name: p.read_bytes() for p in (tmp_path / "patched").iterdir()} == {
        p.name: p.read_bytes() for p in (tmp_path / "stock").iterdir()
    }
    assert_same_step(assert_saved_as_stock(stock, patched), patched, tiny.loss)


def test_unpatch(routes):
    stock, patched = twins(tiny.model)
    assert gornnt.patch(patched) is patched
    assert gornnt.unpatch(patched) is patched and gornnt.unpatch(patched) is patched
    assert type(patched) is type(stock) and vars(patched).keys() == vars(stock).keys()
    assert patched(**tiny.batch()).logits is not None and routes == set()


def test_a_copy_is_patched_in_its_own_right(routes):
    stock, patched = twins(tiny.model)
    twin = copy.deepcopy(patched)
    gornnt.unpatch(patched)
    assert_same_step(stock, twin, tiny.loss)
    assert routes == {"fused"} and all(p.grad is None for p in patched.parameters())


def test_a_forward_that_accelerate_has_wrapped(routes):
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    stock, patched = twins(
        lambda: add_hook_to_module(tiny.model(), AlignDevicesHook("cpu", io_same_device=True))
    )
    assert_same_step(stock, patched, tiny.loss)
    assert routes == {"fused"}
    assert gornnt.unpatch(patched)(**tiny.batch()).logits is not None


@pytest.mark.parametrize("patch_first", [True, False])
def test_the_patch_outlasts_accelerates_mixed_precision(patch_first):
    from accelerate import Accelerator

    accelerator = Accelerator(mixed_precision="bf16", cpu=True)
    steps = [gornnt.patch, accelerator.prepare][:: 1 if patch_first else -1]
    model = accelerator.unwrap_model(steps[1](steps[0](tiny.model())), keep_fp32_wrapper=False)
    assert model(**tiny.batch()).logits is None
    assert gornnt.unpatch(model)(**tiny.batch()).logits is not None


def test_strict_export():
    stock, patched = twins(tiny.model)
    batch = tiny.batch()
    del batch["labels"]
    with torch._dynamo.config.patch(allow_rnn=True):
        exported = torch.export.export(patched.eval(), (), batch, strict=True).module()
    torch.testing.assert_close(exported(**batch).logits, stock.eval()(**batch).logits)


def test_an_error_leaves_the_model_whole():
    stock, patched = twins(tiny.model)
    batch = tiny.batch()
    batch["labels"][1, 0] = 99
    with pytest.raises(RuntimeError, match="99"):
        patched(**batch)
    assert isinstance(patched.joint, torch.nn.Module) and "forward" not in vars(patched.joint)
    assert_same_step(stock, patched, tiny.loss)


def test_dropout_that_cells_share_keeps_its_masks():
    def build():
        model = tiny.model()

        class Dropping(type(model.joint)):
            def forward(self, decoder_hidden_states, encoder_hidden_states):
                return super().forward(
                    torch.nn.functional.dropout(decoder_hidden_states), encoder_hidden_states
                )

        model.joint.__class__ = Dropping
        return model

    with pytest.warns(UserWarning, match="a dropout mask that several cells share"):
        assert_same_step(*twins(build), tiny.loss)


@pytest.mark.filterwarnings("error:.*cannot be fused")
def test_a_joint_among_pefts_modules_to_save(routes):
    import peft

    config = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["joint"])
    models = twins(lambda: peft.get_peft_model(tiny.model(), config))
    assert_same_training(*models, tiny.loss)
    with models[0].disable_adapter(), models[1].disable_adapter():
        torch.testing.assert_close(*(tiny.loss(model, 0) for model in models), rtol=1e-5, atol=0)
    assert routes == {"fused"}


@pytest.mark.filterwarnings("ignore:.*cannot be fused")
def test_stored_logits_of_a_batch_with_no_labels():
    model, batch = gornnt.patch(tiny.model().eval()), tiny.batch()
    batch |= {"labels": batch["labels"][:, :0], "decoder_input_ids": batch["decoder_input_ids"][:, :1]}
    want = model(**batch).loss
    model.joint.register_forward_hook(lambda *_: None)
    torch.testing.assert_close(model(**batch).loss, want)


@pytest.mark.filterwarnings("ignore:.*cannot be fused")
@pytest.mark.parametrize("width", [tiny.BLANK + 3, tiny.BLANK + 7])
@pytest.mark.parametrize("hooked", [False, True])
def test_a_tdt_head_of_another_width_is_refused(width, hooked):
    model = gornnt.patch(tiny.model())
    model.joint.head = torch.nn.Linear(8, width)
    if hooked:
        model.joint.head.register_forward_hook(lambda *_: None)
    with pytest.raises(RuntimeError, match=f"has {width} outputs, but .* needs {tiny.BLANK + 4}"):
        tiny.loss(model, 0)


@pytest.mark.filterwarnings("ignore:.*cannot be fused")
@pytest.mark.parametrize("activation", ["relu", "mish"])
def test_one_encoder_output_serves_several_hypotheses(activation, routes):
    def loss(model, seed):
        batch = tiny.batch(seed)
        encoded = model.get_audio_features(batch.pop("input_features")[:1], batch.pop("attention_mask")[:1])
        return model(encoder_outputs=encoded, **batch, reduction="none").loss

    assert_same_step(*twins(tiny.model, hidden_act=activation), loss)
    assert routes == {"fused" if activation == "relu" else "tiled"}


def test_other_models_are_refused():
    encoder = transformers.ParakeetEncoder(tiny.config().encoder_config)
    with pytest.raises(
        TypeError, match="(?s)ParakeetEncoder is not a known transducer.*ParakeetForTDT.*NeMo"
    ):
        gornnt.patch(encoder)
    assert type(encoder) is transformers.ParakeetEncoder


def test_a_release_that_no_longer_fits_runs_its_own_code(monkeypatch, routes):
    from transformers.loss import loss_tdt

    # Both look like the framework's own: one has another formula, and one an argument that may matter.
    code = """
def forward(self, decoder_hidden_states, encoder_hidden_states):
    return self.head(self.activation(encoder_hidden_states + 2 * decoder_hidden_states))
def tdt_loss(token_logits, scale=2.0, **rest):
    return scale * token_logits.square().mean()
"""
    exec(code, names := {"__name__": "transformers.later"})
    models = twins(tiny.model)
    for model in models:
        model.joint.__class__ = type("Later", (type(model.joint),), {"forward": names["forward"]})
    with pytest.warns(UserWarning, match="in this release Later does not compute what it used to"):
        assert_same_step(*models, tiny.loss)
    monkeypatch.setattr(loss_tdt, "tdt_loss", names["tdt_loss"])
    with pytest.warns(UserWarning, match="logits are used"):
        assert_same_step(*twins(tiny.model), tiny.loss)
    assert loss_tdt.tdt_loss is names["tdt_loss"]


def test_the_manual(tmp_path, monkeypatch, routes):
    # from_pretrained prefers a folder of the model's name.
    monkeypatch.chdir(tmp_path)
    tiny.save_with_processor("nvidia/parakeet-tdt-0.6b-v3")
    names = run_page("docs/frameworks/transformers.md")
    assert names["loss"].isfinite() and names["logits"].ndim == 4 and routes == {"fused"}

    (opening,) = (block for block in snippets("README.md", "python") if "gornnt.patch" in block)
    exec(opening, names := {})
    assert names["model"](**tiny.batch()).logits is None

    names = run_page("docs/frameworks/patch.md", model=tiny.model(), inputs=tiny.batch())
    assert type(names["model"]) is transformers.ParakeetForTDT
