"""A patched model under transformers' Trainer."""

import functools

import gornnt
import pytest
import tiny_transformers as tiny
import torch
from compare import (
    assert_same_gradients,
    twins,
)
from tiny_transformers import transformers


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


def trained(folder, model, rows, between=lambda model: None, kind=transformers.Trainer, **options):
    """The logged loss and the change of each parameter after one update. `between` precedes the training."""
    options |= dict(max_steps=1, optim="sgd", learning_rate=0.01, max_grad_norm=0, logging_steps=1)
    arguments = transformers.TrainingArguments(
        folder, disable_tqdm=True, report_to="none", use_cpu=True, save_strategy="no", **options
    )
    before = {name: p.detach().clone() for name, p in model.named_parameters()}
    trainer = kind(model, arguments, train_dataset=rows)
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


class Summing(transformers.ParakeetForTDT):
    def forward(self, input_features, attention_mask, decoder_input_ids, labels, **kwargs):
        inputs = input_features, attention_mask, decoder_input_ids
        return super().forward(*inputs, labels=labels, reduction="sum")


class SummingWithoutKeywords(Summing):
    def forward(self, input_features, attention_mask, decoder_input_ids, labels):
        return super().forward(input_features, attention_mask, decoder_input_ids, labels)


class SumInTheBatch(transformers.Trainer):
    def _prepare_inputs(self, inputs):
        return super()._prepare_inputs(inputs) | {"reduction": "sum"}


class SumAndAPenalty(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        return model(**inputs, reduction="sum").loss + model.joint.head.weight.square().sum()


class ToldToAverage(SumInTheBatch):
    def train(self):
        self.model_accepts_loss_kwargs = False
        return super().train()


class DroppingTheCount(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        return model(**inputs).loss


@pytest.mark.parametrize(
    ("model_class", "kind", "patched_late"),
    [
        *((Summing, transformers.Trainer, late) for late in (False, True)),
        *((transformers.ParakeetForTDT, SumInTheBatch, late) for late in (False, True)),
        (SummingWithoutKeywords, transformers.Trainer, False),
        (transformers.ParakeetForTDT, SumAndAPenalty, False),
        (transformers.ParakeetForTDT, ToldToAverage, False),
        (transformers.ParakeetForTDT, DroppingTheCount, True),
    ],
)
def test_accumulation_that_is_the_stock_models(model_class, kind, patched_late, tmp_path):
    rows = [{key: tensor[i] for key, tensor in tiny.batch().items()} for i in range(3)]
    options = dict(kind=kind, per_device_train_batch_size=1, gradient_accumulation_steps=3)
    stock, patched = (without_dropout() for _ in range(2))
    stock.__class__ = patched.__class__ = model_class
    want = trained(tmp_path, stock, rows, **options)
    got = trained(tmp_path, patched if patched_late else gornnt.patch(patched), rows, gornnt.patch, **options)
    assert got[0] == pytest.approx(want[0], rel=1e-5)
    assert_same_gradients(got[1], want[1], tolerance=1e-3)


def test_a_sum_that_is_only_logged_leaves_the_steps_averaged(tmp_path):
    class Logging(transformers.Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            with torch.no_grad():
                self.log({"summed": model(**inputs, reduction="sum").loss.item()})
            return super().compute_loss(model, inputs, **kwargs)

    rows = [{key: tensor[i] for key, tensor in tiny.batch().items()} for i in range(3)]
    options = dict(per_device_train_batch_size=1, gradient_accumulation_steps=3)
    want, got = (
        trained(tmp_path, gornnt.patch(without_dropout()), rows, kind=kind, **options)
        for kind in (transformers.Trainer, Logging)
    )
    assert got[0] == pytest.approx(want[0], rel=1e-5)
    assert_same_gradients(got[1], want[1], tolerance=1e-3)


def test_an_empty_transcript_under_trainer(tmp_path):
    batch = tiny.batch()
    batch["labels"][0] = tiny.PAD
    rows = [{key: tensor[i] for key, tensor in batch.items()} for i in range(3)]
    loss, changes = trained(tmp_path, gornnt.patch(tiny.model()), rows)
    assert loss > 0 and all(change.isfinite().all() for change in changes.values())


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
