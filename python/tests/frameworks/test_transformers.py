import copy
import functools
import inspect
import warnings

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


@pytest.mark.filterwarnings("ignore:.*tiled")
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


@pytest.mark.filterwarnings("error:.*tiled")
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


def test_lora_with_dropout_is_tiled_with_one_warning():
    model = gornnt.patch(with_lora(tiny.model(), "head", lora_dropout=0.5))
    with pytest.warns(UserWarning, match="output layer draws random numbers") as caught:
        steps = [step(model, tiny.loss, seed) for seed in range(3)]
    assert sum("tiled" in str(w.message) for w in caught) == 1
    assert [bool(grad.any()) for grad in steps[-1][1].values()] == [True, True]


def test_gradient_checkpointing(routes):
    stock, patched = twins(tiny.model)
    patched.gradient_checkpointing_enable()
    assert_same_step(stock, patched, tiny.loss)
    assert routes == {"fused"}


@pytest.fixture
def without_onednn(monkeypatch):
    """Under autocast PyTorch gives the decoder's LSTM to oneDNN in bfloat16, which fails without AVX-512."""
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)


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


def test_a_hook_on_the_joint_is_honoured_with_one_warning(routes):
    models = twins(tiny.model)
    for model in models:
        model.joint.register_forward_hook(lambda module, inputs, logits: 2 * logits)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_same_training(*models, tiny.loss)
    assert ["has hooks" in str(w.message) for w in caught if "tiled" in str(w.message)] == [True]
    assert routes == {"tiled"}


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


def test_trainer(tmp_path, routes):
    def run(model):
        options = dict(
            max_steps=20, per_device_train_batch_size=1, gradient_accumulation_steps=2, optim="sgd"
        )
        options |= dict(
            learning_rate=0.01, logging_steps=1, disable_tqdm=True, report_to="none", use_cpu=True
        )
        rows = [{name: tensor[i] for name, tensor in tiny.batch().items()} | {"unused": 0} for i in range(3)]
        trainer = transformers.Trainer(
            model, transformers.TrainingArguments(tmp_path, **options), train_dataset=rows
        )
        trainer.train()
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        return torch.tensor([*losses, trainer.evaluate(rows)["eval_loss"]])

    want, got = map(run, twins(tiny.model))
    assert len(want) == 21 and routes == {"fused"}
    torch.testing.assert_close(got, want, rtol=1e-4, atol=0)


@pytest.mark.usefixtures("without_onednn")
def test_trainer_with_lora_checkpointing_and_mixed_precision(tmp_path, routes):
    """All at once, as people fine-tune. The adapter that it saves fits a stock model."""
    import peft

    def build():
        config = peft.LoraConfig(r=2, target_modules=["head", "q_proj"], init_lora_weights=False)
        return peft.get_peft_model(tiny.model(hidden_act="tanh"), config)

    def run(model):
        options = dict(max_steps=2, optim="sgd", learning_rate=0.1, bf16=True, gradient_checkpointing=True)
        options |= dict(disable_tqdm=True, report_to="none", use_cpu=True)
        rows = [{name: tensor[i] for name, tensor in tiny.batch().items()} for i in range(3)]
        before = {name: p.detach().clone() for name, p in model.named_parameters() if p.requires_grad}
        transformers.Trainer(
            model, transformers.TrainingArguments(tmp_path, **options), train_dataset=rows
        ).train()
        return {name: model.get_parameter(name) - p for name, p in before.items()}

    stock, patched = twins(build)
    want, got = run(stock), run(patched)
    assert_same_gradients(got, want, tolerance=2**-4)
    assert routes == {"fused"}
    loaded = peft.PeftModel.from_pretrained(tiny.model(), tmp_path / "checkpoint-2")
    torch.testing.assert_close(*map(peft.get_peft_model_state_dict, (loaded, patched)), rtol=0, atol=0)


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
    from accelerate.state import AcceleratorState

    try:
        accelerator = Accelerator(mixed_precision="bf16", cpu=True)
        steps = [gornnt.patch, accelerator.prepare][:: 1 if patch_first else -1]
        model = accelerator.unwrap_model(steps[1](steps[0](tiny.model())), keep_fp32_wrapper=False)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    assert model(**tiny.batch()).logits is None
    assert gornnt.unpatch(model)(**tiny.batch()).logits is not None


def test_strict_export():
    stock, patched = twins(tiny.model)
    batch = tiny.batch()
    del batch["labels"]
    with torch._dynamo.config.patch(allow_rnn=True):
        exported = torch.export.export(patched.eval(), (), batch, strict=True).module()
    torch.testing.assert_close(exported(**batch).logits, stock.eval()(**batch).logits)


def test_options_reach_the_loss():
    model, batch = tiny.model(durations=[4]), tiny.batch()
    assert gornnt.patch(model)(**batch).loss == torch.inf
    assert gornnt.patch(model, zero_infinity=True)(**batch).loss.isfinite()


def test_an_error_leaves_the_model_whole():
    stock, patched = twins(tiny.model)
    batch = tiny.batch()
    batch["labels"][1, 0] = 99
    with pytest.raises(RuntimeError, match="99"):
        patched(**batch)
    assert isinstance(patched.joint, torch.nn.Module) and "forward" not in vars(patched.joint)
    assert_same_step(stock, patched, tiny.loss)


def refused(model, reason):
    stock = type(model)
    with pytest.raises(TypeError, match=f"(?s){reason}.*ParakeetForTDT.*NeMo.*ESPnet.*SpeechBrain"):
        gornnt.patch(model)
    assert type(model) is stock


def test_other_models_and_losses_are_refused():
    encoder = tiny.config().encoder_config
    refused(transformers.ParakeetEncoder(encoder), "ParakeetEncoder is not a known transducer")
    model = tiny.model()
    model.loss_function = parakeets_loss
    refused(model, "parakeets_loss, is not a known one")


def test_a_release_that_no_longer_fits_is_refused(monkeypatch):
    model = tiny.model()
    model.joint.norm = torch.nn.LayerNorm(8)
    refused(model, "unknown part, norm")

    def ParakeetForTDTLoss(labels, num_items_in_batch): ...

    model = tiny.model()
    model.loss_function = ParakeetForTDTLoss
    refused(model, "unknown argument, num_items_in_batch")

    model = tiny.model()
    joint, before = type(model.joint), type(model.joint).forward
    monkeypatch.setattr(joint, "forward", functools.wraps(before)(lambda *a, **k: before(*a, **k) / 2))
    refused(model, "does not compute what it used to")


@pytest.mark.parametrize("use", [lambda z: z.softmax(-1), lambda z: torch.sum(z), lambda z: z / 2])
def test_code_that_uses_the_logits_is_refused(use):
    class Distilled(transformers.ParakeetForTDT):
        def forward(self, labels=None, **inputs):
            return use(super().forward(labels=labels, **inputs).logits)

    with pytest.raises(TypeError, match="logits, which a patched model does not compute"):
        gornnt.patch(Distilled(tiny.config()))(**tiny.batch())


def test_the_manual(tmp_path, monkeypatch, routes):
    # from_pretrained prefers a folder of the model's name.
    monkeypatch.chdir(tmp_path)
    tiny.save_with_processor("nvidia/parakeet-tdt-0.6b-v3")
    names = run_page("docs/frameworks/transformers.md")
    assert names["loss"].isfinite() and names["logits"].ndim == 4 and routes == {"fused"}

    (opening,) = (block for block in snippets("README.md", "python") if "gornnt.patch" in block)
    exec(opening, names := {})
    assert names["model"](**tiny.batch()).logits is None

    names = run_page("docs/frameworks/patch.md", model=tiny.model())
    assert type(names["model"]) is transformers.ParakeetForTDT
