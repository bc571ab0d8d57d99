"""ESPnet's use_k2_pruned_loss, with gornnt.k2 in place of k2."""

import copy
import sys
import types

import gornnt
import numpy as np
import pytest
import tiny_espnet as tiny
import torch
from batches import snippets
from k2_cases import TYPES, fast_rnnt


class Transcripts(list):
    """fast-rnnt has k2's losses, but not its ragged tensor."""

    def to(self, device):
        return self

    def pad(self, mode, padding_value):
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in self], True, padding_value)


@pytest.mark.parametrize("loss_type", TYPES)
def test_a_step_is_that_of_fast_rnnt(monkeypatch, loss_type):
    options = dict(prune_range=3, lm_scale=0.25, am_scale=0.1, loss_type=loss_type)
    model = tiny.model("transducer", use_k2_pruned_loss=True, k2_pruned_loss_args=options)

    def step(k2):
        monkeypatch.setitem(sys.modules, "k2", k2)
        twin = copy.deepcopy(model)
        loss = tiny.loss(twin, 0)
        loss.backward()
        return loss, {name: p.grad for name, p in twin.named_parameters()}

    want = step(types.SimpleNamespace(**vars(fast_rnnt()), RaggedTensor=Transcripts))
    assert want[0].isfinite()
    torch.testing.assert_close(step(gornnt.k2), want)


def test_the_manual(tmp_path, monkeypatch):
    """Runs ESPnet's whole training command through the page's script, without k2."""
    import yaml

    monkeypatch.chdir(tmp_path)
    np.save("speech.npy", np.random.default_rng(0).standard_normal((30, 8), dtype=np.float32))
    config = tiny.config("transducer", use_k2_pruned_loss=True, k2_pruned_loss_args={"prune_range": 2})
    files = {
        "speech": "one speech.npy",
        "text": "one 2 3 4",
        "shape": "one 30,8",
        "tokens": "\n".join(tiny.TOKENS),
        "config.yaml": yaml.safe_dump(config),
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n")
    options = "--config config.yaml --output_dir out --token_list tokens --max_epoch 2 --num_workers 0"
    options += (
        " --batch_type unsorted --use_preprocessor false --use_tensorboard false --use_matplotlib false"
    )
    options += " --num_att_plot 0"
    for part in "train", "valid":
        options += f" --{part}_shape_file shape --{part}_data_path_and_name_and_type speech,speech,npy"
        options += f" --{part}_data_path_and_name_and_type text,text,text_int"
    monkeypatch.setattr(sys, "argv", ["train.py", *options.split()])
    monkeypatch.setitem(sys.modules, "k2", None)  # so that the script's is removed afterwards

    (script,) = (block for block in snippets("docs/frameworks/k2.md", "python") if "espnet2" in block)
    exec(script, {"__name__": "__main__"})
    stats = torch.load("out/checkpoint.pth", weights_only=False)["reporter"]["stats"]
    first, second = (stats[epoch]["valid"]["loss_transducer"] for epoch in (1, 2))
    assert 0 < second < first
    assert "am_proj.weight" in torch.load("out/2epoch.pth")
