import sys

import gornnt
import numpy as np
import pytest
import tiny_espnet as tiny
import torch
from batches import snippets
from compare import assert_same_step, assert_same_training, assert_saved_as_stock, twins, with_lora

pytestmark = pytest.mark.filterwarnings("ignore:.*cannot be fused")
both = pytest.mark.parametrize("kind", tiny.TASKS)


def pair(kind, build=tiny.model, **options):
    stock, patched = twins(build, kind, **options)
    if kind == "transducer":  # which imports warp-transducer at its first step, unless it is patched
        stock.criterion_transducer = tiny.RNNTLoss(fastemit_lambda=stock.fastemit_lambda)
    return stock, patched


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("asr", dict(ctc_weight=0.3)),
        ("transducer", dict(auxiliary_ctc_weight=0.3, auxiliary_lm_loss_weight=0.2, transducer_weight=0.7)),
    ],
    ids=["asr", "transducer"],
)
def test_training(kind, options, routes):
    assert_same_training(*pair(kind, **options), tiny.loss, rate=0.003)
    assert routes == {"fused"}


@pytest.mark.parametrize(
    ("options", "route"),
    [
        *(({"activation": name}, "fused") for name in ("relu", "swish", "identity")),
        ({"activation": "leaky_relu", "joint": {"leakyrelu_neg_slope": 0.3}}, "fused"),
        ({"activation": "swish", "joint": {"swish_beta": 2.0}}, "tiled"),
        ({"activation": "mish"}, "tiled"),
        ({"fastemit_lambda": 0.3}, "fused"),
    ],
    ids=str,
)
def test_options(options, route, routes):
    assert_same_step(*pair("transducer", **options), tiny.loss)
    assert routes == {route}


def test_multi_blank(routes):
    from tiny_nemo import losses

    stock, patched = pair("asr", transducer_multi_blank_durations=[2, 4], ctc_weight=0.0)
    assert stock.blank_id == 2
    # ESPnet's kernels, which are NeMo's, need a GPU. NeMo has a PyTorch version of them.
    reference = losses.rnnt_pytorch.MultiblankRNNTLossPytorch(2, [2, 4], "mean_batch", sigma=0.05)
    stock.criterion_transducer = reference
    assert_same_step(stock, patched, lambda model, seed: model(*tiny.batch(seed, first=3))[0])
    assert routes == {"fused"}


@both
@pytest.mark.filterwarnings("error:.*cannot be fused")
def test_lora_on_the_output_layer(kind, routes):
    assert_same_training(*pair(kind, lambda kind: with_lora(tiny.model(kind), "lin_out")), tiny.loss)
    assert routes == {"fused"}


@both
def test_validation(kind):
    models = pair(kind, report_cer=True)
    with torch.no_grad():
        want, got = (model.eval()(*tiny.batch()) for model in models)
    assert want[1]["cer_transducer"] is not None
    torch.testing.assert_close(got, want)
    if kind == "transducer":
        assert models[1].error_calculator.beam_search.joint_network is models[1].joint_network


@both
def test_a_pickle_loads_without_this_package(kind):
    assert_saved_as_stock(*twins(tiny.model, kind))


@both
def test_the_patchs_options_reach_the_loss(kind):
    stock, patched = pair(kind)
    stock.criterion_transducer = gornnt.RNNTLoss(
        blank=0, reduction="mean_volume", delay_penalty=0.2, fastemit_lambda=0.1
    )
    patched.criterion_transducer = gornnt.RNNTLoss(blank=0, reduction="mean_volume", fastemit_lambda=0.5)
    assert_same_step(stock, gornnt.patch(patched, delay_penalty=0.2, fastemit_lambda=0.1), tiny.loss)


def test_other_objectives_are_refused():
    with pytest.raises(TypeError, match="set use_k2_pruned_loss to false"):
        gornnt.patch(tiny.model("transducer", use_k2_pruned_loss=True))
    model = tiny.model("asr")
    model.joint_network = None
    with pytest.raises(TypeError, match="has no joint network"):
        gornnt.patch(model)


@both
def test_the_manual(kind, tmp_path, monkeypatch, routes):
    """Runs ESPnet's whole training command through the page's script, without warp-transducer."""
    import yaml

    monkeypatch.chdir(tmp_path)
    np.save("speech.npy", np.random.default_rng(0).standard_normal((30, 8), dtype=np.float32))
    files = {
        "speech": "one speech.npy",
        "text": "one 2 3 4",
        "shape": "one 30,8",
        "tokens": "\n".join(tiny.TOKENS),
    }
    for name, text in (files | {"config.yaml": yaml.safe_dump(tiny.config(kind))}).items():
        (tmp_path / name).write_text(text + "\n")
    options = "--config config.yaml --output_dir out --token_list tokens --max_epoch 2 --num_workers 0"
    options += " --batch_type unsorted"
    options += " --use_preprocessor false --use_tensorboard false --use_matplotlib false --num_att_plot 0"
    for part in "train", "valid":
        options += f" --{part}_shape_file shape --{part}_data_path_and_name_and_type speech,speech,npy"
        options += f" --{part}_data_path_and_name_and_type text,text,text_int"
    monkeypatch.setattr(sys, "argv", ["train.py", *options.split()])
    monkeypatch.setitem(sys.modules, "warprnnt_pytorch", None)  # so that the script's is removed afterwards

    (script,) = (
        b for b in snippets("docs/frameworks/espnet.md", "python") if f"({tiny.TASKS[kind].__name__})" in b
    )
    exec(script, {"__name__": "__main__"})
    assert routes == {"fused"}
    tiny.model(kind).load_state_dict(torch.load("out/2epoch.pth"))
