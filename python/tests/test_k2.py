"""What gornnt.k2 does where k2 fails or waits: hard input, bad input, and torch.compile."""

from functools import partial

import gornnt
import pytest
import torch
from batches import assert_same, error, in_float64
from gornnt import k2
from k2_cases import ORIGINS, STARTS, TYPES, grads, inputs, recipe, smoothed
from torch.testing import assert_close


def whole(lm, am, symbols, boundary):
    """The simple loss and its gradients, from all of its logits in float64."""
    lm, am, symbols, boundary = in_float64([lm, am, symbols, boundary])
    costs = gornnt.rnnt_loss(
        am[:, :, None] + lm[:, None], symbols, boundary[:, 3], boundary[:, 2], 0, -1, "none"
    )
    return [costs.detach(), *grads(costs, lm, am)]


def simple(lm, am, symbols, boundary, **options):
    costs = k2.rnnt_loss_simple(lm, am, symbols, 0, boundary, reduction="none", **options)
    return [costs.detach(), *grads(costs, lm, am)]


def step(function, lm, am, *rest, **options):
    costs = function(lm, am, *rest, **options)
    return [costs.detach(), *grads(costs, lm, am)]


@pytest.mark.parametrize("validate", [True, False])
@pytest.mark.parametrize("gap", [20, 45, 120, 600])
def test_logits_far_apart_are_exact(device, gap, validate):
    lm, am, *indices = inputs(device, torch.float32)
    lm, am = lm + gap * torch.eye(6).to(lm)[1], am + gap * torch.eye(6).to(am)[2]
    pairs = zip(simple(lm, am, *indices, validate=validate), whole(lm, am, *indices), strict=True)
    assert all(error(*pair) < 1e-5 for pair in pairs)


def smoothed_from_logits(lm, am, symbols, boundary, scales, rnnt_type):
    """What k2_cases.smoothed returns, by the definition, from all the logits in float64."""
    lm, am, symbols, boundary = in_float64([lm, am, symbols, boundary])
    log_lm = lm.log_softmax(2)
    log_unigram = log_lm.logsumexp((0, 1))
    scores = (
        (1 - sum(scales)) * (am[:, :, None] + lm[:, None]).log_softmax(3)
        + scales[0] * log_lm[:, None]
        + scales[1] * (am + log_unigram).log_softmax(2)[:, :, None]
    )
    py = scores[..., 0].mT
    px = scores[:, :, :-1].gather(3, symbols[:, None, :, None].expand(-1, am.shape[1], -1, 1))[..., 0].mT
    if rnnt_type == "constrained":
        px = px + py[:, 1:]
    if rnnt_type == "regular":
        ends = torch.arange(am.shape[1] + 1) == boundary[:, 3, None, None]
        px = torch.nn.functional.pad(px, (0, 1)).masked_fill(ends, -torch.inf)
    totals, occupancies = k2.mutual_information_recursion(px, py, boundary, return_grad=True)
    return [-totals.detach(), *occupancies, *grads(-totals, lm, am)]


def far_apart(device, how, gap, dtype=torch.float32, rows=ORIGINS):
    lm, am, *indices = inputs(device, dtype, rows)
    if how == "scattered":  # some cells underflow, and others do not
        return gap * lm, gap * am, *indices
    # All do, as does the unigram. The blank and the first symbol are about as likely as each other.
    favourites = gap * torch.eye(6).to(lm)
    return lm + favourites[0], am + favourites[1], *indices


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("scales", [(0, 0), (0.25, 0), (0.2, 0.3)])
@pytest.mark.parametrize("gap", [300, 665, 700, 750, 3000, 1e6])
@pytest.mark.parametrize("how", ["scattered", "opposed"])
def test_logits_any_distance_apart_are_exact(device, monkeypatch, how, gap, scales, dtype):
    monkeypatch.setattr(k2._far_cells, "_MAX_LOGITS", 100)
    for rnnt_type, rows in zip(TYPES, (ORIGINS, STARTS, ORIGINS), strict=True):
        arguments = far_apart(device, how, gap, dtype, rows)
        got = smoothed(k2, *arguments, scales, rnnt_type=rnnt_type)
        want = smoothed_from_logits(*arguments, scales, rnnt_type)
        assert_close([t.cpu() for t in got], [t.to(dtype) for t in want])


def from_logprobs(lm, am, symbols, boundary, **options):
    px, py = k2.get_rnnt_logprobs(lm, am, symbols, 0, boundary=boundary, **options)
    return -k2.mutual_information_recursion(px, py, boundary, **options)


@pytest.mark.parametrize("gap", [1, 120, 700, 1e4])
def test_logprobs_any_distance_apart_are_exact(device, gap):
    arguments = far_apart(device, "opposed", gap, torch.float64)
    assert_close([t.cpu() for t in step(from_logprobs, *arguments)], whole(*arguments))


def test_a_cell_whose_every_token_is_masked_has_no_arcs(device):
    lm, am, *indices = inputs(device)
    with torch.no_grad():
        lm[0, 4, :3], am[0, 1, 3:], indices[0][0, 4] = -torch.inf, -torch.inf, 5
    got = simple(lm, am, *indices)
    assert got[0].isfinite().all()
    assert_close([t.cpu() for t in got], whole(lm, am, *indices))


@pytest.mark.parametrize("function", [simple, partial(step, from_logprobs)], ids=["loss", "logprobs"])
def test_a_call_that_may_not_wait_gives_up_on_an_utterance_that_underflows(device, monkeypatch, function):
    lm, am, *indices = inputs(device, torch.float32)
    with torch.no_grad():
        lm[1, 1, 1] = am[1, 2, 2] = 800
        lm[2, 5, 1] = am[2, 0, 2] = 800  # the cell that these meet in is padding
    want = function(lm, am, *indices)
    monkeypatch.setattr(k2._boundary, "on_gpu", lambda t: True)
    costs, *gradients = function(lm, am, *indices, validate=False)
    assert costs[1].isnan() and not any(g[1].any() for g in gradients)
    assert_close([t[::2] for t in (costs, *gradients)], [t[::2] for t in want])


def test_the_padding_of_logprobs_never_matters(device):
    lm, am, symbols, boundary = arguments = inputs(device, torch.float32)
    want = simple(*arguments)
    with torch.no_grad():
        lm[1, 3:], am[1, 7:], symbols[1, 2:] = torch.nan, torch.inf, -100
    assert_close(step(from_logprobs, *arguments), want)


def test_the_terms_of_a_joint_recursion_must_match():
    px, py = torch.zeros(1, 2, 4), torch.zeros(1, 3, 3)
    for terms in ([px], [py, py]), ([], []):
        with pytest.raises(ValueError, match="they must have as many"):
            k2.joint_mutual_information_recursion(*terms)
    with pytest.raises(RuntimeError, match=r"px\[1\] has shape \(1, 2, 3\), but must be \(1, 2, 4\)"):
        k2.joint_mutual_information_recursion([px, px[..., :3]], [py, py])


def test_ragged_transcripts_are_padded(device):
    padded = k2.RaggedTensor([[3, 1], [], [2]]).to(device).pad(mode="constant", padding_value=7)
    assert_same(padded, torch.tensor([[3, 1], [7, 7], [2, 7]], dtype=torch.int32, device=device))
    empty = k2.RaggedTensor([[], []])
    assert empty.pad("constant", 0).shape == (2, 0)
    with pytest.raises(ValueError, match="mode is 'replicate'"):
        empty.pad("replicate", 0)
    with pytest.raises(AttributeError, match="for shape, use k2's own"):
        _ = empty.shape
    with pytest.raises(TypeError, match="a list of lists of integers"):
        k2.RaggedTensor("[[1 2] [3]]")


@pytest.mark.parametrize("lowest", [-torch.inf, torch.finfo(torch.float32).min])
def test_a_masked_vocabulary(device, lowest):
    lm, am, *indices = inputs(device, torch.float32)
    masked = [torch.nn.functional.pad(t, (0, 2), value=lowest) for t in (lm, am)]
    got, want = smoothed(k2, *masked, *indices), smoothed(k2, lm, am, *indices)
    assert_close(got[:3] + [g[..., :6] for g in got[3:]], want)
    assert not any(g[..., 6:].any() for g in got[3:])


@pytest.mark.parametrize("junk", [torch.nan, torch.inf, -torch.inf])
def test_padding_never_matters(device, junk):
    lm, am, symbols, boundary = inputs(device, torch.float32)
    want = smoothed(k2, lm, am, symbols, boundary, (0.25, 0))
    with torch.no_grad():
        lm[1, 3:], am[1, 7:], symbols[1, 2:] = junk, junk, -100
    got = smoothed(k2, lm, am, symbols, boundary, (0.25, 0))
    assert_close(got, want)
    assert not got[3][1, 3:].any() and not got[4][1, 7:].any()


def test_nan_stays_in_its_utterance(device):
    lm, am, *indices = inputs(device, torch.float32)
    want = simple(lm, am, *indices)
    am.detach()[1, 3, 2] = torch.nan
    got = simple(lm, am, *indices)
    assert all(t[1].isnan().any() for t in got)
    assert_close([t[::2] for t in got], [t[::2] for t in want])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bits_and_autocast(device, dtype):
    arguments = inputs(device, dtype)
    want = smoothed(k2, *in_float64(arguments))
    with torch.autocast(device, dtype):
        got = smoothed(k2, *arguments)
        assert recipe(k2, *arguments).dtype == torch.float32
    assert_close([t.cpu() for t in got], [t.float() for t in want[:3]] + [t.to(dtype) for t in want[3:]])
    px, py = (torch.randn(1, n, 4).to(device, dtype).requires_grad_() for n in (2, 3))
    assert_same(*(step(k2.mutual_information_recursion, *p)[0] for p in ((px, py), (px.float(), py.float()))))


@pytest.mark.parametrize("rnnt_type", TYPES)
@pytest.mark.parametrize(
    "rows", [[[0, 0, 0, 5], [0, 0, 3, 6]], [[0, 0, 0, 5], [0, 0, 0, 1]]], ids=["one", "all"]
)
def test_empty_transcripts(device, rnnt_type, rows):
    lm, am, *indices = inputs(device, rows=rows)
    got = step(partial(recipe, k2), lm, am, *indices, rnnt_type=rnnt_type)
    joint = am[0, :5] + lm[0, 0]
    scores = (
        0.375 * joint.log_softmax(1) + 0.125 * lm[0, 0].log_softmax(0) + (3 * joint.tanh()).log_softmax(1)
    )
    assert_close(
        [t[0] for t in got], [-scores[:, 0].sum(), *(g[0] for g in grads(-scores[:, 0].sum(), lm, am))]
    )
    assert all(t.isfinite().all() for t in got)


def test_a_large_batch_goes_in_pieces(device, monkeypatch):
    arguments = inputs(device)
    want = smoothed(k2, *arguments)
    monkeypatch.setattr(k2._lattice, "_MAX_CELLS", 150)
    assert_close(smoothed(k2, *arguments), want, rtol=1e-12, atol=1e-14)  # a GPU sums in any order


def test_runs_repeat_bit_for_bit(device):
    arguments = inputs(device, torch.float32, [[0, 0, 90, 200]] * 4, vocab=5)
    torch.use_deterministic_algorithms(device != "cpu", warn_only=True)  # cuBLAS would want a variable set
    try:
        assert_same(*(step(partial(recipe, k2), *arguments) for _ in range(2)))
    finally:
        torch.use_deterministic_algorithms(False)


def test_backward_twice_but_no_second_derivative():
    lm, am, symbols, boundary = inputs()
    px, py = torch.randn(2, 1, 3, 3).double().requires_grad_()
    for cost, x in (
        (k2.rnnt_loss_smoothed(lm, am, symbols, 0, boundary=boundary), am),
        (k2.mutual_information_recursion(px[:, :2], py).sum(), py),
        (k2.joint_mutual_information_recursion([px[:, :2]], [py]).sum(), py),
        (k2.get_rnnt_logprobs(lm, am, symbols, 0)[1].sum(), am),
    ):
        first, second = (torch.autograd.grad(cost, x, create_graph=True)[0] for _ in range(2))
        assert_same(first, second)
        with pytest.raises(RuntimeError, match="differentiated twice"):
            first.square().sum().backward()


def test_costs_may_be_changed_in_place():
    lm, am, *indices = inputs()
    for call in every_function(lm, am, *indices)[:4]:
        costs = call()
        (want,) = torch.autograd.grad(costs.sum(), am, retain_graph=True)
        assert_close(torch.autograd.grad(costs.mul_(2).sum(), am, retain_graph=True)[0], 2 * want)


def test_am_is_pruned_without_a_copy():
    lm, am, _, _ = inputs()
    am_pruned, lm_pruned = k2.do_rnnt_pruning(am, lm[..., :4], torch.tensor([1, 2]).expand(3, 12, 2))
    assert am_pruned.data_ptr() == am.data_ptr() and am_pruned.shape == (3, 12, 2, 6)
    assert_same(lm_pruned, lm[:, None, 1:3, :4].expand(-1, 12, -1, -1))


def every_function(lm, am, symbols, boundary, **options):
    """Calls that take the boundary."""
    logits, ranges = am[:, :, None] + lm[:, None], torch.arange(6).expand(3, 12, 6)
    px, py = logits[:, :, 1:, 1].mT, logits[..., 0].mT
    rest = {"boundary": boundary, **options}
    return [
        partial(k2.rnnt_loss, logits, symbols, 0, reduction="none", **rest),
        partial(k2.rnnt_loss_pruned, logits, symbols, ranges, 0, reduction="none", **rest),
        partial(k2.rnnt_loss_simple, lm, am, symbols, 0, reduction="none", **rest),
        partial(k2.mutual_information_recursion, px, py, **rest),
        partial(k2.get_rnnt_prune_ranges, px, py, s_range=3, **rest),
    ]


@pytest.mark.parametrize(
    "row", [[0, 0, 6, 7], [0, 0, 2, 13], [-1, 0, 2, 7], [3, 0, 2, 7], [0, 8, 2, 7], [0, 0, 2, -1]]
)
def test_a_bad_boundary(device, row):
    lm, am, symbols, boundary = inputs(device)
    boundary[1] = torch.tensor(row)
    for call in every_function(lm, am, symbols, boundary):
        with pytest.raises(RuntimeError, match=rf"boundary\[1\] is \{row}: utterance 1 must have 0 <="):
            call()
    for call in every_function(lm, am, symbols, boundary, validate=False)[:4]:
        costs = call()
        (grad,) = torch.autograd.grad(costs, am, torch.ones_like(costs), retain_graph=True)
        assert costs.isnan().tolist() == [False, True, False] and grad[0].any() and not grad[1].any()


def test_a_bad_symbol(device):
    lm, am, symbols, boundary = inputs(device)
    symbols[2, 3] = 6
    for call in every_function(lm, am, symbols, boundary)[:3]:
        with pytest.raises(RuntimeError, match=r"symbols\[2, 3\] is 6: .* outside the vocabulary of 6"):
            call()
    for call in every_function(lm, am, symbols, boundary, validate=False)[:3]:
        assert call().isnan().tolist() == [False, False, True]


@pytest.mark.parametrize("columns", [[-1, 0], [6, 7], [1, 3]])
def test_a_bad_range(device, columns):
    lm, am, symbols, boundary = inputs(device)
    ranges = torch.arange(2).repeat(3, 12, 1)
    ranges[2, 4] = torch.tensor(columns)
    with pytest.raises(RuntimeError, match=r"ranges\[2, 4"):
        logits = sum(k2.do_rnnt_pruning(am, lm, ranges.to(device)))
        k2.rnnt_loss_pruned(logits, symbols, ranges, 0, boundary)


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"boundary": torch.zeros(3, 2).long()}, RuntimeError, r"boundary has shape \(3, 2\), .* \(3, 4\)"),
        ({"boundary": torch.zeros(3, 4)}, RuntimeError, "boundary has type torch.float32"),
        ({"boundary": ORIGINS}, TypeError, "boundary is of type list"),
        (
            {"boundary": torch.tensor([[0, 0, 5, 4]] * 3), "rnnt_type": "modified"},
            RuntimeError,
            "a frame for each",
        ),
        ({"boundary": torch.tensor([[0, 0, 0, 0]] * 3)}, RuntimeError, "begin_frame < end_frame"),
        ({"lm": torch.zeros(3, 6, 7)}, RuntimeError, r"lm has shape \(3, 6, 7\), but must be \(3, S\+1, 6\)"),
        ({"symbols": torch.ones(3, 6).long()}, RuntimeError, r"symbols has shape .* \(3, 5\)"),
        ({"termination_symbol": 6}, RuntimeError, "termination_symbol is 6"),
        ({"termination_symbol": None}, TypeError, "termination_symbol is of type NoneType"),
        ({"lm_only_scale": torch.tensor(ORIGINS)}, TypeError, "lm_only_scale is of type Tensor"),
        ({"delay_penalty": None}, TypeError, "delay_penalty is of type NoneType, but must be a number"),
        ({"reduction": "mean_volume"}, ValueError, "reduction is 'mean_volume'"),
        ({"rnnt_type": "monotonic"}, ValueError, "rnnt_type is 'monotonic'"),
    ],
)
def test_bad_arguments_are_named(change, kind, message):
    arguments = dict(zip(("lm", "am", "symbols", "boundary"), inputs(), strict=True), termination_symbol=0)
    with pytest.raises(kind, match=message):
        k2.rnnt_loss_smoothed(**arguments | change)


def test_s_range_is_any_kind_of_integer():
    arguments = inputs()
    choose = partial(k2.get_rnnt_prune_ranges, *smoothed(k2, *arguments)[1:3], arguments[3])
    assert_same(choose(torch.tensor(3)), choose(3))
    with pytest.raises(TypeError, match="s_range is of type float, but must be an integer"):
        choose(3.0)


def objective(lm, am, symbols, boundary):
    """Every function."""
    logits = am[:, :, None] * lm[:, None]
    totals = k2.mutual_information_recursion(logits[:, :, 1:, 1].mT, logits[..., 0].mT, boundary)
    costs, (px_grad, py_grad) = k2.rnnt_loss(logits, symbols, 0, boundary, return_grad=True)
    costs = costs + px_grad.std() + py_grad.std() + k2.rnnt_loss_smoothed(40 * lm, 40 * am, symbols, 0)
    px, py = k2.get_rnnt_logprobs(lm, am, symbols, 0, "regular", boundary)
    totals = totals + k2.joint_mutual_information_recursion([px, px], [py, 2 * py], boundary)[1]
    return recipe(k2, lm, am, symbols, boundary, s_range=4, delay_penalty=0.1) + costs - totals


def test_one_graph_serves_changing_shapes_and_boundaries(device):
    torch.compiler.reset()
    compiled = torch.compile(objective, backend="aot_eager", fullgraph=True, dynamic=True)
    for i, rows in enumerate([ORIGINS, STARTS, [[0, 0, 7, 15], [0, 0, 0, 2]]]):
        arguments = inputs(device, torch.float32, rows, vocab=9)
        with torch._dynamo.config.patch(error_on_recompile=i > 0):
            assert_close(step(compiled, *arguments), step(objective, *arguments))
    arguments[3][1, 3] = 16
    with pytest.raises(RuntimeError, match=r"boundary\[1\]"):
        compiled(*arguments)


@pytest.mark.parametrize("rows", [ORIGINS, STARTS], ids=["origins", "starts"])
def test_the_operators_outputs_are_as_declared(device, rows):
    lm, am, symbols, boundary = inputs(device, torch.float16, rows)
    px, py = smoothed(k2, lm, am, symbols, boundary)[1:3]
    ranges = k2.get_rnnt_prune_ranges(px, py, boundary, 4)
    logits = sum(k2.do_rnnt_pruning(am, lm, ranges)).detach()
    for name, arguments in {
        "k2_simple_loss": (lm, am, symbols, boundary, 0, 0.1, 0.1, "regular", 0.0, True, True),
        "k2_loss": (logits, symbols, ranges, boundary, 0, "regular", 0.0, False, True),
        "k2_occupancies": (logits, symbols, ranges, boundary, 0, "regular", 0.0, False, True),
        "k2_recursion": (px, py, boundary, True),
        "k2_joint_recursion": (torch.stack([px, px]).half(), torch.stack([py, py]).half(), boundary, True),
        "k2_logprobs": (lm, am, symbols, boundary, 0, "regular", True),
        "k2_logprobs_backward": (px, py, lm, am, symbols, boundary, 0, "regular", True),
        "k2_prune_ranges": (px, py, boundary, 4, True),
        "k2_lm_rows": (lm.detach(), ranges, True),
    }.items():
        operator = getattr(torch.ops.gornnt, name).default
        torch.library.opcheck(operator, arguments, test_utils=("test_schema", "test_faketensor"))


def test_without_validation_the_host_never_waits(gpu):
    """A graph's capture fails if the host waits."""
    arguments = inputs(gpu, torch.float32)
    upstream, graph = torch.ones(3, device=gpu), torch.cuda.CUDAGraph()

    def run():
        costs = recipe(k2, *arguments, validate=False)
        return [costs.detach(), *torch.autograd.grad(costs, arguments[:2], upstream)]

    with torch.cuda.stream(torch.cuda.Stream()):
        run()
    with torch.cuda.graph(graph):
        got = run()
    arguments[3][0, 3] = 10
    graph.replay()
    assert_close(got, run())


def test_without_validation_no_value_is_read(monkeypatch):
    """The path that a GPU takes, on the CPU."""
    arguments = inputs(dtype=torch.float32)
    want = step(partial(recipe, k2), *arguments)
    monkeypatch.setattr(k2._boundary, "on_gpu", lambda t: True)
    with monkeypatch.context() as patch:
        for name in ("item", "tolist", "cpu", "nonzero", "__bool__", "__int__"):
            patch.setattr(torch.Tensor, name, lambda *_, name=name: pytest.fail(f"a call of {name}"))
        got = step(partial(recipe, k2), *arguments, validate=False)
        others = smoothed(k2, *arguments, validate=False), step(from_logprobs, *arguments, validate=False)
    assert_close(got, want)
    assert_close(others, (smoothed(k2, *arguments), simple(*arguments)))
    assert recipe(k2, *arguments[:3], torch.tensor(STARTS), validate=False).isnan().all()


def test_the_recipe_reads_its_boundary_once_unless_it_changes(monkeypatch):
    """The path that a GPU takes, on the CPU."""
    lm, am, symbols, boundary = arguments = inputs()
    reads, tolist = [], torch.Tensor.tolist
    monkeypatch.setattr(k2._boundary, "on_gpu", lambda t: True)
    monkeypatch.setattr(torch.Tensor, "tolist", lambda t: reads.append(t.shape) or tolist(t))
    for steps in (1, 2):
        recipe(k2, *arguments)
        assert reads == [boundary.shape] * steps

    occupancies = smoothed(k2, *arguments)[1:3]
    ranges = k2.get_rnnt_prune_ranges(*occupancies, boundary, 3)
    with pytest.raises(RuntimeError, match="lm has the columns 0 to 3"):
        k2.do_rnnt_pruning(am, lm[:, :4], ranges)
    ranges[1, 2, 0], boundary[2, 3] = 6, 13
    with pytest.raises(RuntimeError, match=r"ranges\[1, 2, 0\] is 6"):
        k2.do_rnnt_pruning(am, lm, ranges)
    with pytest.raises(RuntimeError, match=r"boundary\[2\]"):
        k2.get_rnnt_prune_ranges(*occupancies, boundary, 3)
