"""JointBatch against the losses of its stored logits, and the one declaration of the options."""

import inspect
import pickle

import gornnt
import pytest
import torch
from batches import ROOT, assert_same, joiner, step
from gornnt import JointBatch
from gornnt._options import OPERATOR_DEFAULTS, OPTIONS

TDT = {"activation": "relu", "durations": [0, 1, 2], "sigma": 0.05}


def logits_of(encoder, predictor, weight, bias, *_):
    return torch.nn.functional.linear((encoder[:, :, None] + predictor[:, None]).relu(), weight, bias)


def test_each_method_uses_the_batchs_options(device):
    arguments = joiner(device, torch.float64, extra=3)
    batch, lattice = JointBatch(*arguments, **TDT), {"durations": [0, 1, 2], "sigma": 0.05}
    stored = logits_of(*arguments), *arguments[4:]
    torch.testing.assert_close(
        step(lambda *_: batch.loss("none", skip_threshold=0, delay_penalty=0.1), arguments),
        step(lambda *_: gornnt.tdt_loss(*stored, reduction="none", delay_penalty=0.1, **lattice), arguments),
    )
    torch.testing.assert_close(batch.posteriors(), gornnt.posteriors(*stored, **lattice))
    got, want = batch.align(), gornnt.align(*stored, **lattice)
    torch.testing.assert_close(*([*a, a.durations, a.log_probs] for a in (got, want)))
    assert got.report.cells.tolist() == [21, 20, 24] and want.report is None
    assert_same(batch.loss(return_report=True)[1].cells, got.report.cells)


def test_an_alignments_durations_and_log_probs(device):
    arguments = joiner(device, torch.float64, extra=3)
    path = JointBatch(*arguments, **TDT).align(delay_penalty=0.3)
    tokens, targets = logits_of(*arguments)[..., :-3].log_softmax(-1), arguments[4]
    for b, labels in enumerate(arguments[6].tolist()):
        frames, durations = path.frames[b, :labels], path.durations[b, :labels]
        want = tokens[b, frames, torch.arange(labels), targets[b, :labels].long()]
        torch.testing.assert_close(path.log_probs[b, :labels], want.detach())
        assert ((frames + durations)[:-1] <= frames[1:]).all() and set(durations.tolist()) <= {0, 1, 2}
        assert (path.durations[b, labels:] == -1).all() and not path.log_probs[b, labels:].any()
    assert path.durations.max() > 0
    assert_same(pickle.loads(pickle.dumps(path)).log_probs, path.log_probs)


def test_decoding_leaves_out_what_is_only_for_training():
    arguments = joiner(extra=3)
    training = {"dropout": 0.5, "omega": 1.0, "fastemit_lambda": 0.5, "clamp": 0.1, "zero_infinity": True}
    plain, trained = JointBatch(*arguments, **TDT), JointBatch(*arguments, **TDT, **training)
    assert_same((*trained.align(), *trained.posteriors()), (*plain.align(), *plain.posteriors()))
    assert_same(trained.loss(dropout=0.0, omega=0.0, sigma=None), plain.loss())


@pytest.mark.parametrize("lengths", [1, 3])
def test_one_encoder_output_serves_every_transcript(device, lengths):
    encoder, predictor, weight, bias, targets, frames, labels = joiner(device, frames=(7, 7, 7))
    rest = predictor, weight, bias, targets

    def results(encoder_out, frames):
        batch = JointBatch(encoder_out, *rest, frames, labels)
        costs = batch.loss("none")
        return costs, torch.autograd.grad(costs.square().sum(), encoder), batch.align(), batch.posteriors()

    torch.testing.assert_close(results(encoder[:1], frames[:lengths]), results(encoder[[0, 0, 0]], frames))
    with pytest.raises(RuntimeError, match="batch size"):
        JointBatch(encoder[:2], *rest, frames, labels).loss()


def test_options_are_attributes_that_cannot_be_set():
    batch = JointBatch(*joiner(extra=3), **TDT)
    assert (batch.activation, batch.blank, batch.weight.shape) == ("relu", -1, (12, 8))
    assert "weight=<(12, 8)>" in repr(batch) and "durations=[0, 1, 2]" in repr(batch)
    with pytest.raises(AttributeError):
        batch.blank = 0


def test_a_compiled_batch():
    def run(*arguments):
        batch = JointBatch(*arguments, **TDT)
        frames, scores = batch.align()
        return batch.loss(), frames, scores

    arguments = joiner(extra=3)
    assert_same(torch.compile(run, backend="aot_eager", fullgraph=True)(*arguments), run(*arguments))


FUNCTIONS = [f for f in map(vars(gornnt).get, gornnt.__all__) if hasattr(f, "__signature__")]


@pytest.mark.parametrize(
    "function",
    [*FUNCTIONS, JointBatch.__init__, JointBatch.loss, JointBatch.align],
    ids=lambda f: f.__qualname__,
)
def test_help_shows_each_option_and_others_are_refused(function):
    parameters = inspect.signature(function).parameters
    assert all(p.kind is not p.VAR_KEYWORD for p in parameters.values())
    assert [name for name in parameters.keys() & OPTIONS if f"\n    {name}: " not in function.__doc__] == []
    required = {p.name: None for p in parameters.values() if p.default is p.empty}
    with pytest.raises(TypeError, match="unexpected keyword argument 'fast_emit'"):
        function(**required, fast_emit=0.1)


def test_every_option_of_the_operators_has_a_place_of_its_own():
    assert len(FUNCTIONS) == 12
    assert list(OPERATOR_DEFAULTS) == sorted(
        (name for name, option in OPTIONS.items() if option.place is not None), key=lambda n: OPTIONS[n].place
    )


def test_an_option_is_declared_once():
    """The frameworks' adapters name their own attributes, and abi.py mirrors the C header."""
    sources = [p for p in (ROOT / "python/gornnt").rglob("*.py") if p.parent.name != "_frameworks"]
    assert sorted(p.name for p in sources for _ in range(p.read_text().count("fastemit_lambda"))) == [
        "_options.py",
        "abi.py",
    ]
