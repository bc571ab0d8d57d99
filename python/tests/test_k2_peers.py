"""gornnt.k2 against k2's stored results, and against fast-rnnt itself."""

import inspect
import json
import warnings
from pathlib import Path

import pytest
import safetensors.torch
import torch
from batches import error, in_float64
from gornnt import k2
from k2_cases import ORIGINS, STARTS, TYPES, fast_rnnt, grads, inputs, recipe, smoothed
from torch.testing import assert_close

VECTORS = Path(__file__).with_name("vectors") / "k2_pruned_api.safetensors"
with safetensors.safe_open(VECTORS, "pt") as file:
    CASES = json.loads(file.metadata()["cases"])

each_boundary = pytest.mark.parametrize("rows", [ORIGINS, STARTS], ids=["origins", "starts"])
each_type = pytest.mark.parametrize("rnnt_type", TYPES)


def assert_agree(got, want):
    assert_close([t.cpu() for t in got], want, rtol=1e-7, atol=1e-7)  # its delay penalty is float32


@pytest.mark.parametrize("name", CASES)
def test_k2s_vectors(device, name):
    case, v = CASES[name], safetensors.torch.load_file(VECTORS, device)
    options = {"termination_symbol": 0, "boundary": v["boundary"], "reduction": "none", **case["options"]}
    function = getattr(k2, case["function"])
    if "ranges" in case:
        logits = v["pruned_logits"].requires_grad_()
        costs = function(logits, v["symbols"], v[case["ranges"]], **options)
        got = {"logits_grad": torch.autograd.grad(costs.sum(), logits)[0]}
    else:
        lm, am = v["lm"].requires_grad_(), v["am"].requires_grad_()
        costs, (px_grad, py_grad) = function(lm, am, v["symbols"], return_grad=True, **options)
        got = dict(zip(("lm_grad", "am_grad"), torch.autograd.grad(costs.sum(), (lm, am)), strict=True))
        # These were stored, and the ranges chosen, after fast-rnnt's backward had negated them in place.
        ranges = k2.get_rnnt_prune_ranges(-px_grad, -py_grad, v["boundary"], 4)
        got |= {"px_grad": -px_grad, "py_grad": -py_grad, "ranges": ranges}
    want = {key.split(".")[1]: t for key, t in v.items() if key.startswith(f"{name}.")}
    assert_close(got | {"costs": costs}, want, rtol=1e-6, atol=1e-5)


@pytest.mark.parametrize("name", [name for name in k2.__all__ if name != "RaggedTensor"])
def test_the_arguments_are_theirs(name):
    ours, theirs = (inspect.signature(getattr(m, name)).parameters.values() for m in (k2, fast_rnnt()))
    theirs = [(p.name, p.default) for p in theirs]
    # Where the two differ, the positions follow k2, and return_grad is a keyword.
    if name == "rnnt_loss":
        assert theirs.pop() == ("return_grad", False)
    if name == "rnnt_loss_pruned":
        theirs[-1] = "use_hat_loss", False
    assert [(p.name, p.default) for p in ours if p.kind is not p.KEYWORD_ONLY] == theirs


@each_boundary
@each_type
@pytest.mark.parametrize("scales", [(0, 0), (0.25, 0), (0.2, 0.3), (1, 0)])
def test_smoothed(device, rows, rnnt_type, scales):
    arguments, options = inputs(device, rows=rows), {"rnnt_type": rnnt_type, "delay_penalty": 0.125}
    want = smoothed(fast_rnnt(), *in_float64(arguments), scales, **options)
    assert_agree(smoothed(k2, *arguments, scales, **options), want)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("delay_penalty", [-1.0, 0.5])
def test_no_boundary_and_the_last_entry_as_blank(reduction, delay_penalty):
    lm, am, symbols, _ = inputs()

    def results(m):
        arguments = symbols - 1, 5, None, "regular", delay_penalty, reduction
        costs = m.rnnt_loss_simple(lm, am, *arguments), m.rnnt_loss(am[:, :, None] + lm[:, None], *arguments)
        return [t for c in costs for t in (c, *grads(c, lm, am))]

    assert_agree(results(k2), results(fast_rnnt()))


@each_boundary
@each_type
def test_whole_logits(device, rows, rnnt_type):
    def results(m, lm, am, symbols, boundary):
        logits = am[:, :, None] * lm[:, None]
        costs = m.rnnt_loss(logits, symbols, 0, boundary, rnnt_type, 0.125, "none")
        return [costs, *grads(costs, logits)]

    arguments = inputs(device, rows=rows)
    assert_agree(results(k2, *arguments), results(fast_rnnt(), *in_float64(arguments)))


@each_boundary
@each_type
@pytest.mark.parametrize("pruned", [False, True], ids=["whole", "pruned"])
def test_the_losses_of_logits_return_their_occupancies(device, rows, rnnt_type, pruned):
    def results(m, lm, am, symbols, boundary):
        options = {"rnnt_type": rnnt_type, "delay_penalty": 0.125, "reduction": "none", "return_grad": True}
        if pruned:
            ranges = k2.get_rnnt_prune_ranges(*smoothed(k2, *arguments, **options)[1:3], arguments[3], 4)
            ranges = ranges.to(am.device)
            logits = torch.mul(*m.do_rnnt_pruning(am, lm, ranges))
            costs, occupancies = m.rnnt_loss_pruned(logits, symbols, ranges, 0, boundary, **options)
        else:
            logits = am[:, :, None] * lm[:, None]
            costs, occupancies = m.rnnt_loss(logits, symbols, 0, boundary, **options)
        assert costs.isfinite().all()
        return [costs, *(t.clone() for t in occupancies), *grads(costs, logits)]

    arguments = inputs(device, rows=rows)
    assert_agree(results(k2, *arguments), results(fast_rnnt(), *in_float64(arguments)))


@each_boundary
@each_type
def test_the_recipe(device, rows, rnnt_type):
    def results(m, lm, am, *rest):
        costs = recipe(m, lm, am, *rest, s_range=4, rnnt_type=rnnt_type, delay_penalty=0.125)
        return [costs, *grads(costs, lm, am)]

    arguments = inputs(device, rows=rows)
    want = results(fast_rnnt(), *in_float64(arguments))
    assert want[0].isfinite().all()
    assert_agree(results(k2, *arguments), want)


@pytest.mark.parametrize("extra_frames", [0, 1], ids=["modified", "regular"])
@pytest.mark.parametrize("s_range", [2, 3, 9])
def test_ranges_of_any_numbers(device, extra_frames, s_range):
    px, py, boundary = torch.rand(3, 5, 12 + extra_frames), torch.rand(3, 6, 12), torch.tensor(ORIGINS)
    for b, labels in enumerate(boundary[:, 2]):
        px[b, labels:], py[b, labels + 1 :] = 0, 0  # no path visits the padding
    want = fast_rnnt().get_rnnt_prune_ranges(px, py, boundary, s_range)
    assert_close(k2.get_rnnt_prune_ranges(px.to(device), py.to(device), boundary, s_range).cpu(), want)


def test_a_narrow_range_is_widened_with_one_warning(monkeypatch):
    monkeypatch.setattr(k2._lattice, "_widened", set())
    arguments = inputs(rows=[[0, 0, 3, 3], [0, 0, 9, 3]])
    with pytest.warns(UserWarning, match=r"s_range is 2, .* boundary\[1\].* 4: widening"):
        got = recipe(k2, *arguments, s_range=2)
    assert_close(got, recipe(fast_rnnt(), *arguments, s_range=2))

    arguments = inputs(rows=[[0, 0, 11, 3]])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        got = recipe(k2, *arguments, s_range=2)
    assert_close(got, recipe(fast_rnnt(), *arguments, s_range=2))


@each_type
@pytest.mark.parametrize("rows", [None, ORIGINS, STARTS])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_logprobs(device, rnnt_type, rows, dtype):
    def results(m, lm, am, symbols, boundary):
        px, py = m.get_rnnt_logprobs(lm, am, symbols, 0, rnnt_type, rows and boundary)
        torch.manual_seed(1)
        upstream = [torch.randn(t.shape).to(t) for t in (px, py)]
        if m is not k2:  # fast-rnnt passes a gradient from px's constant last frame on to lm
            upstream[0].masked_fill_(px.isinf(), 0)
        return [px, py, *torch.autograd.grad((px, py), (lm, am), upstream)]

    arguments = inputs(device, dtype, rows or ORIGINS)
    want = [t.to(dtype) for t in results(fast_rnnt(), *in_float64(arguments))]
    assert_close([t.cpu() for t in results(k2, *arguments)], want)


@pytest.mark.parametrize("extra_frames", [0, 1], ids=["modified", "regular"])
@pytest.mark.parametrize("rows", [None, ORIGINS, STARTS])
@pytest.mark.parametrize("count", [1, 3])
def test_the_joint_recursion(device, extra_frames, rows, count):
    def results(m, px, py):
        shares = m.joint_mutual_information_recursion(px.unbind(), py.unbind(), rows and torch.tensor(rows))
        return [shares, *grads(shares, px, py)]

    scores = [torch.randn(count, *shape).double() for shape in ((3, 5, 12 + extra_frames), (3, 6, 12))]
    scores[0][-1, :, 2, 5] = -torch.inf
    scores = [t.to(device).requires_grad_() for t in scores]
    assert_agree(results(k2, *scores), results(fast_rnnt(), *in_float64(scores)))


@pytest.mark.parametrize("extra_frames", [0, 1], ids=["modified", "regular"])
@pytest.mark.parametrize("rows", [None, ORIGINS, STARTS, [[2, 4, 2, 4], [5, 0, 5, 12], [0, 1, 1, 12]]])
def test_the_recursion(device, extra_frames, rows):
    def results(m, px, py):
        totals, occupancies = m.mutual_information_recursion(px, py, rows and torch.tensor(rows), True)
        return [totals, *(t.clone() for t in occupancies), *grads(totals, px, py)]

    shapes = (3, 5, 12 + extra_frames), (3, 6, 12)
    scores = [(2 + torch.randn(shape, dtype=torch.float64)).to(device).requires_grad_() for shape in shapes]
    assert_agree(results(k2, *scores), results(fast_rnnt(), *in_float64(scores)))


@pytest.mark.parametrize("spread", [1, 4])
def test_float32_gradients_are_within_1e_5_of_float64(device, spread):
    lm, am, *indices = inputs(device, torch.float32, [[0, 0, 101, 433], [0, 0, 60, 300]], vocab=500)
    arguments = spread * lm, spread * am, *indices
    got, want = smoothed(k2, *arguments), smoothed(fast_rnnt(), *in_float64(arguments))
    assert all(error(*pair) < 1e-5 for pair in zip(got, want, strict=True))


def test_a_confident_models_float32_gradient_is_within_1e_5_of_float64(device):
    """Label u is all but certain at frame 4u + 1, so the gradient is a small difference of large terms."""
    lm, am, symbols, boundary = arguments = inputs(device, torch.float32, [[0, 0, 60, 433]], vocab=500)
    u, y = torch.arange(60, device=device), symbols[0]
    with torch.no_grad():
        am[..., 0] += 20
        am[0, 4 * u + 1, y] += 35
        lm[0, u, y] += 8
        lm[0, u + 1, y] -= 25
    got, want = smoothed(k2, *arguments, (0, 0)), smoothed(fast_rnnt(), *in_float64(arguments), (0, 0))
    assert want[0] < 2
    assert_close([t.cpu().double() for t in got[1:]], want[1:], rtol=0, atol=1e-5)
