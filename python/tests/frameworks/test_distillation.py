"""The guide to distillation, consistency and N-best lists, on tiny models."""

import copy

import gornnt
import pytest
import tiny_nemo
import tiny_transformers
import torch
from batches import snippets
from compare import assert_same_gradients, assert_same_step, step

DISTILLING, CONSISTENCY, N_BEST, MWER = snippets("docs/guides/distillation.md", "python")


@pytest.fixture
def page(tmp_path, monkeypatch):
    """The variables of the blocks on transformers."""
    monkeypatch.chdir(tmp_path)  # from_pretrained prefers a folder of the model's name
    tiny_transformers.save_with_processor("nvidia/parakeet-tdt-0.6b-v3")
    exec(DISTILLING + N_BEST + MWER, names := {})
    return names


def test_distilling_has_the_gradient_of_stored_logits(page):
    inputs = page["processor"]([page["audio"]], text=["a bad cab"], sampling_rate=16000)
    page["optimizer"].param_groups[0]["lr"] = 0.0
    page["student"].eval()

    def from_stored_logits(student, _):
        given = {name: t for name, t in inputs.items() if name != "labels"}
        ours, theirs = student(**given).logits, page["teacher"](**given).logits.detach()
        lengths = torch.tensor([ours.shape[1]]), torch.tensor([ours.shape[2] - 1])
        weights = sum(gornnt.posteriors(theirs, inputs["labels"], *lengths, durations=[0, 1, 2]))
        p, q = (
            torch.cat([z[..., :-3].log_softmax(-1), z[..., -3:].log_softmax(-1)], -1)
            for z in (theirs.double(), ours.double())
        )
        divergence = (weights * (p.exp() * (p - q)).sum(-1)).sum().float()
        return divergence + student(**inputs, reduction="mean_batch").loss

    want = from_stored_logits(page["student"], 0)
    page["student"].zero_grad()
    grads = {}
    page["optimizer"].register_step_pre_hook(
        lambda *_: grads.update({name: p.grad for name, p in page["student"].named_parameters()})
    )
    divergence = page["distil"](inputs)
    assert divergence > 0 and all(p.grad is None for p in page["teacher"].parameters())
    loss = page["student"](**inputs, reduction="mean_batch").loss
    assert divergence + loss.item() == pytest.approx(want.item(), rel=1e-5)
    assert_same_gradients(grads, step(page["student"], from_stored_logits)[1])


def alone(page, model, text):
    """The stock model's cost of one transcript."""
    inputs = page["processor"]([page["audio"]], text=[text], sampling_rate=16000)
    return model(**inputs, reduction="sum").loss


def test_each_hypothesis_has_its_own_score(page):
    want = torch.stack([-alone(page, page["teacher"], text) for text in page["hypotheses"]])
    torch.testing.assert_close(page["scores"], want.detach())


def test_mwer_is_that_of_the_stock_models_costs(page):
    def stock(model, _):
        costs = torch.stack([alone(page, model, text) for text in page["hypotheses"]])
        return (-costs).softmax(0) @ torch.tensor([0.0, 1, 1, 2]) + 0.01 * costs[0]

    def fused(model, _):
        return page["mwer_loss"](model, page["audio"], page["hypotheses"], "a bad cab")

    assert_same_step(page["teacher"], copy.deepcopy(page["teacher"]), stock, fused)


def test_consistency_in_nemos_training_step(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = tiny_nemo.model("tdt", fuse=True, dropout=0.2)
    before.save_to("model.nemo")
    loader = torch.utils.data.DataLoader([tiny_nemo.batch(0), tiny_nemo.batch(1)], batch_size=None)
    exec(CONSISTENCY, names := {"train_loader": loader})
    logged = names["trainer"].callback_metrics
    assert 0 < logged["consistency"] < logged["train_loss"]
    assert type(names["model"]) is names["ConsistentModel"]
    assert not names["model"].joint.enc.weight.equal(before.joint.enc.weight)
