import copy
import functools
import inspect
import types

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

    stock, patched = twins(tiny.model)
    stock.accepts_loss_kwargs = False  # or Trainer would sum the accumulated steps
    want, got = run(stock), run(patched)
    assert len(want) == 21 and routes == {"fused"}
    torch.testing.assert_close(got, want, rtol=1e-4, atol=0)


def trained(folder, model, rows, between=lambda model: None, **options):
    """The logged loss and the change of each parameter after one update. `between` precedes the training."""
    options |= dict(max_steps=1, optim="sgd", learning_rate=0.01, max_grad_norm=0, logging_steps=1)
    arguments = transformers.TrainingArguments(
        folder, disable_tqdm=True, report_to="none", use_cpu=True, save_strategy="no", **options
    )
    before = {name: p.detach().clone() for name, p in model.named_parameters()}
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    between(model)
    return trainer.train().training_loss, {name: p - before[name] for name, p in model.named_parameters()}


def without_dropout(name="ParakeetForTDT"):
    torch.manual_seed(0)
    model = tiny.model(name)
    for module in model.modules():
        for attribute in "dropout", "dropout_positions", "activation_dropout", "attention_dropout":
            if isinstance(getattr(module, attribute, None), float):
                setattr(module, attribute, 0.0)
    return model


@pytest.mark.parametrize("name", ["ParakeetForTDT", "ParakeetForRNNT"])
@pytest.mark.parametrize("patched_late", [False, True], ids=["before Trainer", "after Trainer"])
def test_four_equal_micro_batches_give_the_update_of_one(name, patched_late, tmp_path):
    row = {key: tensor[1] for key, tensor in tiny.batch().items()}

    def run(steps):
        model = without_dropout(name) if patched_late else gornnt.patch(without_dropout(name))
        options = dict(per_device_train_batch_size=1, gradient_accumulation_steps=steps)
        return trained(tmp_path, model, [row] * steps, gornnt.patch, **options)

    want, got = run(1), run(4)
    summing = gornnt.patch(without_dropout(name))
    summing.accepts_loss_kwargs = True
    options = dict(per_device_train_batch_size=1, gradient_accumulation_steps=4)
    assert trained(tmp_path, summing, [row] * 4, **options)[0] == pytest.approx(4 * want[0], rel=1e-5)
    assert got[0] == pytest.approx(want[0], rel=1e-5)
    assert_same_gradients(got[1], want[1], tolerance=1e-3)


def test_a_subclass_that_divides_by_trainers_count_keeps_it(tmp_path):
    class Counting(transformers.ParakeetForTDT):
        def forward(self, input_features, attention_mask, decoder_input_ids, labels, **kwargs):
            inputs = input_features, attention_mask, decoder_input_ids
            output = super().forward(*inputs, labels=labels, reduction="sum")
            output.loss = output.loss / kwargs["num_items_in_batch"]
            return output

    rows = [{key: tensor[i] for key, tensor in tiny.batch().items()} for i in range(2)]
    options = dict(per_device_train_batch_size=1, gradient_accumulation_steps=2)
    models = [without_dropout() for _ in range(2)]
    for model in models:
        model.__class__ = Counting
    want, got = (trained(tmp_path, model, rows, **options) for model in (models[0], gornnt.patch(models[1])))
    assert got[0] == pytest.approx(want[0], rel=1e-5)
    assert_same_gradients(got[1], want[1], tolerance=1e-3)


@pytest.mark.parametrize("change", ["summed", "count dropped"])
def test_accumulated_steps_give_the_update_of_their_whole_batch(change, tmp_path):
    class Dropping(transformers.ParakeetForTDT):
        def forward(self, input_features, attention_mask, decoder_input_ids, labels, **kwargs):
            kwargs.pop("num_items_in_batch", None)
            return super().forward(input_features, attention_mask, decoder_input_ids, labels=labels, **kwargs)

    def run(size, steps):
        model = without_dropout()
        if change == "summed":
            model.loss_function = functools.partial(model.loss_function, reduction="sum")
        else:
            model.__class__ = Dropping
        rows = [{key: tensor[1] for key, tensor in tiny.batch().items()}] * 4
        return trained(
            tmp_path,
            gornnt.patch(model),
            rows,
            per_device_train_batch_size=size,
            gradient_accumulation_steps=steps,
        )

    want, got = run(4, 1), run(1, 4)
    assert got[0] == pytest.approx(want[0], rel=1e-5)
    assert_same_gradients(got[1], want[1], tolerance=1e-3)


def test_an_empty_transcript_under_trainer(tmp_path):
    batch = tiny.batch()
    batch["labels"][0] = tiny.PAD
    rows = [{key: tensor[i] for key, tensor in batch.items()} for i in range(3)]
    loss, changes = trained(tmp_path, gornnt.patch(tiny.model()), rows)
    assert loss > 0 and all(change.isfinite().all() for change in changes.values())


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


def own_step(model, inputs, around=lambda function, *args: function(*args), **options):
    """A user's copy of ParakeetForTDT's forward. `around` calls the joint and the loss."""
    encoded = model.get_audio_features(inputs["input_features"], inputs["attention_mask"])
    labels = inputs["targets"]

    def joint_and_loss(encoder, decoder):
        logits = model.joint(
            encoder_hidden_states=encoder[:, :, None], decoder_hidden_states=decoder[:, None]
        )
        lengths = encoded.attention_mask.sum(-1), (labels != tiny.PAD).sum(-1)
        parts = logits[..., : tiny.BLANK + 1], logits[..., tiny.BLANK + 1 :]
        return model.loss_function(
            *parts, labels, *lengths, tiny.BLANK, [0, 1, 2], **{"reduction": "mean_batch"} | options
        )

    return around(joint_and_loss, encoded.pooler_output, model.decoder(inputs["decoder_input_ids"]))


def with_forward(forward, **options):
    """Stock and patched twins whose class has this forward."""

    def build():
        model = tiny.model(**options)
        model.__class__ = type("Own", (type(model),), {"forward": forward})
        return model

    return twins(build)


def with_targets(model, seed):
    batch = tiny.batch(seed)
    return model(targets=batch.pop("labels"), **batch)


def test_a_forward_whose_labels_have_another_name(routes):
    stock, patched = with_forward(lambda self, **inputs: own_step(self, inputs))
    assert_same_step(stock, patched, with_targets)
    assert routes == {"fused"}
    plain = with_targets(patched.eval(), 0)
    assert with_targets(gornnt.patch(patched, delay_penalty=0.5), 0) != plain


def test_options_that_reach_the_loss_hold_for_that_call_alone():
    def forward(self, **inputs):
        return torch.stack(
            [own_step(self, inputs, **options) for options in ({}, {"delay_penalty": 0.0}, {})]
        )

    stock, patched = (model.eval() for model in with_forward(forward))
    first, second, third = with_targets(gornnt.patch(patched, delay_penalty=0.5), 0)
    torch.testing.assert_close(second, with_targets(stock, 0)[0])
    assert first == third != second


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
