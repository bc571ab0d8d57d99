"""joint_kl_loss against its definition in float64, and under each of PyTorch's ways to run it."""

import io
import math
from functools import partial

import divergence_reference as reference
import gornnt
import pytest
import torch
from batches import ACTIVATIONS, assert_same, confident_joiner, error, in_float64, joiner, step
from gornnt import JointBatch, joint_kl_loss
from gornnt._binding import native
from torch.utils.checkpoint import checkpoint

WINDOWS = torch.tensor([[0, 2], [0, 3], [1, 5], [2, 6]]).expand(3, 4, 2)
VARIANTS = {
    "regular": {"blank": 0},
    "tdt": {"durations": [0, 1, 2], "sigma": 0.05},
    "multi-blank": {"big_blank_durations": [2, 3], "sigma": 0.05},
    "hat": {"hat": True},
    "modified": {"rnnt_type": "modified", "delay_penalty": 0.2},
    "constrained": {"rnnt_type": "constrained"},
    "windows": {"windows": WINDOWS},
}


def pair(device="cpu", dtype=torch.float64, **shape):
    """The student's four inputs, a wider teacher's, and the three indices."""
    return [*joiner(device, dtype, **shape)[:4], *joiner(device, dtype, hidden=12, **shape)]


def on_tensors(loss=joint_kl_loss, student=None, teacher=None, **options):
    """The loss as a function of `pair`'s tensors. `student` and `teacher` are the batches' options."""
    ours = student or {}
    theirs = ours if teacher is None else teacher

    def function(*t):
        return loss(JointBatch(*t[:4], *t[8:], **ours), JointBatch(*t[4:], **theirs), **options)

    return function


def results(function, arguments):
    """The costs, and each input's gradient or None. The upstream gradient has both signs."""
    costs = function(*arguments).cpu()
    upstream = torch.linspace(-2, 3, costs.numel(), dtype=costs.dtype).view_as(costs)
    wanted = [t for t in arguments if t is not None and t.requires_grad]
    grads = torch.autograd.grad(costs, wanted, upstream, allow_unused=True)
    return [costs.detach(), *(g if g is None else g.cpu() for g in grads)]


def assert_as_defined(arguments, **options):
    got, want = (
        results(on_tensors(f, **options), arguments) for f in (joint_kl_loss, reference.joint_kl_loss)
    )
    torch.testing.assert_close(got, want, rtol=1e-7, atol=1e-7)
    return got


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("weights", ["occupancy", "uniform"])
@pytest.mark.parametrize("symmetric", [False, True])
def test_each_variant(device, variant, weights, symmetric):
    arguments = pair(device, extra=3 * (variant == "tdt"))
    options = dict(weights=weights, symmetric=symmetric, temperature=1.5, reduction="none")
    costs, *grads = assert_as_defined(arguments, student=VARIANTS[variant], **options)
    assert (costs > 0).all() and [g is not None for g in grads] == [True] * 4 + [symmetric] * 4


@pytest.mark.parametrize("reduction", ["sum", "mean", "mean_cell"])
@pytest.mark.parametrize("weights", ["occupancy", "uniform"])
@pytest.mark.parametrize("symmetric", [False, True])
def test_each_reduction(device, reduction, weights, symmetric):
    arguments = pair(device, labels=(2, 0, 3), extra=3)
    assert_as_defined(
        arguments, student=VARIANTS["tdt"], reduction=reduction, weights=weights, symmetric=symmetric
    )


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_joiner_has_its_own_activation_and_lattice(device, activation):
    arguments = pair(device)
    arguments[3] = None
    own = {"activation": activation, "delay_penalty": 0.3, "clamp": 0.001, "fastemit_lambda": 1.0}
    assert_as_defined(arguments, student=own, teacher={"rnnt_type": "modified"}, symmetric=True)


@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize("frozen", [(0, 1), (2, 3, 4), (0, 1, 2, 3)], ids=str)
def test_only_some_inputs_want_a_gradient(device, reduction, frozen):
    arguments = [t.detach() if i in frozen else t for i, t in enumerate(pair(device))]
    assert_as_defined(arguments, symmetric=True, reduction=reduction)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (torch.float32, torch.float32),
        (torch.float32, torch.bfloat16),
        (torch.bfloat16, torch.float16),
        (torch.float16, torch.float64),
    ],
    ids=str,
)
@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_the_types_may_differ(device, ours, theirs, reduction):
    arguments = [*pair(device, ours)[:4], *pair(device, theirs)[4:]]
    options = {"symmetric": True, "reduction": reduction}
    got = results(on_tensors(**options), arguments)
    want = results(on_tensors(reference.joint_kl_loss, **options), in_float64(arguments))
    assert [t.dtype for t in got] == [torch.promote_types(theirs, torch.float32), *[ours] * 4, *[theirs] * 4]
    rounding = max(1e-5, *(2 * torch.finfo(dtype).eps for dtype in (ours, theirs)))
    assert all(error(a, b) < rounding for a, b in zip(got, want, strict=True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("symmetric", [False, True])
def test_a_model_against_itself_costs_nothing(device, dtype, symmetric):
    def loss(*arguments):
        batch = JointBatch(*arguments, **VARIANTS["tdt"])
        return joint_kl_loss(batch, batch, symmetric=symmetric)

    assert not any(t.any() for t in step(loss, joiner(device, dtype, extra=3)))


def test_models_that_nearly_agree_keep_their_relative_accuracy(device):
    """The divergence is near 1e-7 a cell, which float32 would lose in a difference of log-probabilities."""
    teacher = joiner(device, torch.float32, vocab=40)
    arguments = [*teacher[:2], *((0.999 * t).detach().requires_grad_() for t in teacher[2:4]), *teacher]
    got = results(on_tensors(reduction="none"), arguments)
    want = results(on_tensors(reference.joint_kl_loss, reduction="none"), in_float64(arguments))
    assert want[0].max() < 1e-4 and all(error(got[i], want[i]) < 1e-3 for i in range(5))


def test_a_token_that_both_mask_adds_nothing(device):
    arguments = pair(device)
    for bias in arguments[3], arguments[7]:
        bias.detach()[0] = -math.inf
    assert all(t.isfinite().all() for t in assert_as_defined(arguments, symmetric=True))


def test_a_teacher_with_no_path_costs_nothing(device):
    arguments = pair(device, frames=(7, 3, 6))
    costs, encoder_grad, *_ = assert_as_defined(
        arguments, student={"rnnt_type": "modified"}, reduction="none"
    )
    assert costs[1] == 0 and not encoder_grad[1].any()


def test_the_report_has_the_weight_that_was_left_out(device):
    teacher = JointBatch(*(arguments := confident_joiner(device)))
    student = JointBatch(*arguments[:2], 0.8 * arguments[2], *arguments[3:])
    arcs = teacher.posteriors(skip_threshold=0)
    occupancy = (arcs.blank + arcs.label).flatten(1)
    exact, whole = joint_kl_loss(student, teacher, reduction="none", skip_threshold=0, return_report=True)
    assert whole.cells.tolist() == [60 * 21, 40 * 11] and not whole.error_bound.any()
    torch.testing.assert_close(joint_kl_loss(student, teacher, reduction="none"), exact, rtol=1e-6, atol=0)

    costs, report = joint_kl_loss(student, teacher, reduction="none", skip_threshold=0.01, return_report=True)
    assert (report.computed < report.cells / 4).all() and (costs < exact).all()
    below = occupancy.where(occupancy < 0.01, 0).sum(1)
    assert (report.error_bound > 0).all() and (report.error_bound <= 1.001 * below).all()


@pytest.mark.parametrize("shared", [(0,), (4,), (0, 4)], ids=["student", "teacher", "both"])
def test_one_encoder_output_serves_every_transcript(device, shared):
    arguments = pair(device, frames=(7, 7, 7))
    arguments = [t[:1].detach().requires_grad_() if i in shared else t for i, t in enumerate(arguments)]
    arguments[9] = arguments[9][:1]
    assert_as_defined(arguments, symmetric=True, reduction="none")


def test_each_joiner_has_its_own_padding(device):
    arguments = pair(device)
    for i in 0, 5:
        arguments[i] = torch.nn.functional.pad(
            arguments[i].detach(), (0, 0, 0, 2), value=math.nan
        ).requires_grad_()
    got = results(on_tensors(symmetric=True), arguments)
    plain = [t.nan_to_num() for t in arguments]
    torch.testing.assert_close(got, results(on_tensors(reference.joint_kl_loss, symmetric=True), plain))


@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_each_joiner_draws_its_own_mask_which_backward_shares(device, reduction):
    arguments = pair(device, frames=(3, 2), labels=(1, 2), vocab=5)
    function = on_tensors(student={"dropout": 0.3, "adapter_dropout": 0.2}, reduction=reduction)

    def loss(*inputs, seed=1):
        torch.manual_seed(seed)
        return function(*inputs, *arguments[4:])

    assert torch.autograd.gradcheck(loss, arguments[:4], fast_mode=True)
    assert_same(step(loss, arguments[:4]), step(loss, arguments[:4]))
    assert not torch.equal(loss(*arguments[:4]), loss(*arguments[:4], seed=2))
    assert (function(*arguments[4:8], *arguments[4:]) > 0).all()


@pytest.mark.parametrize(("reduction", "passes"), [("mean", 1), ("none", 2)])
def test_a_reduced_loss_computes_the_logits_once(monkeypatch, reduction, passes):
    entered, call = [], native.call
    monkeypatch.setattr(native, "call", lambda name, *rest: entered.append(name) or call(name, *rest))
    results(on_tensors(reduction=reduction), pair())
    assert entered.count("rnnt_divergence") == passes


def test_backward_may_run_twice():
    arguments = pair()
    cost = on_tensors()(*arguments)
    once, doubled = (torch.autograd.grad(k * cost, arguments[:4], retain_graph=True) for k in (1, 2))
    assert_same([2 * g for g in once], list(doubled))


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_the_teacher_may_come_from_inference_mode_and_indices_may_be_reused(device, reduction):
    arguments, function = pair(device), on_tensors(reduction=reduction)
    want = torch.autograd.grad(function(*arguments).sum(), arguments[:4])
    with torch.inference_mode():
        arguments[4:8] = [t.clone() for t in arguments[4:8]]
    costs = function(*arguments)
    for index in arguments[8:]:
        index.fill_(1)
    assert_same(torch.autograd.grad(costs.sum(), arguments[:4]), want)


@pytest.mark.parametrize("weights", ["occupancy", "uniform"])
def test_it_repeats_bit_for_bit(device, weights):
    arguments = pair(device, torch.bfloat16, frames=(40, 31), labels=(9, 12), vocab=70)
    function = on_tensors(weights=weights, symmetric=True, memory_budget=1)
    assert_same(results(function, arguments), results(function, arguments))


def test_autocast_with_a_loss_scale(device):
    """The gradients are below float16's smallest number until the scale is applied."""
    arguments, function = pair(device, torch.float32), on_tensors(temperature=300.0, reduction="mean_cell")
    with torch.autocast(device, torch.float16):
        cost = function(*arguments)
    assert_same(cost, function(*(t.half() if t.is_floating_point() else t for t in arguments)))
    got = torch.autograd.grad(2**20 * cost, arguments[:4])
    exact = in_float64(arguments)
    want = torch.autograd.grad(2**20 * function(*exact), exact[:4])
    assert want[0].abs().median() < 2**20 * 2**-24
    assert all(a.dtype == torch.float32 and error(a, b) < 0.01 for a, b in zip(got, want, strict=True))


@pytest.mark.parametrize("options", [{"symmetric": True, "temperature": 2.0}, {"reduction": "none"}], ids=str)
def test_one_compiled_graph_serves_changing_shapes(device, options):
    torch.compiler.reset()
    function = on_tensors(student={"durations": [0, 1], "dropout": 0.1}, **options)
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    for frames, labels in ((7, 4, 6), (2, 4, 3)), ((11, 10), (5, 1)):
        arguments, both = pair(device, frames=frames, labels=labels, extra=2), []
        for f in compiled, function:
            torch.manual_seed(1)
            with torch._dynamo.config.patch(error_on_recompile=True):
                both.append(results(f, arguments))
        assert_same(*both)


def test_inductor_with_autocast_a_report_and_one_encoder_output(device):
    def loss(encoder, *rest):
        with torch.autocast(device, torch.bfloat16):
            cost, report = on_tensors(return_report=True)(encoder[:1], *rest)
        return cost * report.cells.sum()

    torch.compiler.reset()
    arguments = pair(device, torch.float32)
    got, want = (results(f, arguments) for f in (torch.compile(loss, fullgraph=True), loss))
    assert all(error(got[i], want[i]) < 2**-7 for i in range(5))


def test_opcheck(device, monkeypatch):
    from gornnt._ops import divergence

    calls, operator = [], divergence._forward_operator
    monkeypatch.setattr(divergence, "_forward_operator", lambda *a: calls.append(a) or operator(*a))
    on_tensors(symmetric=True)(*pair(device))
    assert set(torch.library.opcheck(operator, calls[0]).values()) == {"SUCCESS"}


def test_a_program_that_was_exported_without_gradients_has_them():
    class Loss(torch.nn.Module):
        def forward(self, *arguments):
            return on_tensors()(*arguments)

    arguments = pair()
    torch.export.save(torch.export.export(Loss(), tuple(t.detach() for t in arguments)), file := io.BytesIO())
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    torch.testing.assert_close(results(loaded, arguments), results(Loss(), arguments))


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_checkpointing(reduction):
    arguments = pair()
    function = on_tensors(student={"dropout": 0.2}, symmetric=True, reduction=reduction)
    both = []
    for f in function, partial(checkpoint, function, use_reentrant=False):
        torch.manual_seed(1)
        both.append(results(f, arguments))
    assert_same(*both)
    with pytest.raises(RuntimeError, match="preserve_rng_state"):
        results(partial(checkpoint, function, use_reentrant=False, preserve_rng_state=False), arguments)


def test_other_derivatives_are_refused():
    arguments, function = pair(), on_tensors()
    (grad,) = torch.autograd.grad(function(*arguments), arguments[0], create_graph=True)
    with pytest.raises(RuntimeError, match="differentiated twice"):
        (grad.square().sum() + arguments[0].sum()).backward()
    with pytest.raises(RuntimeError, match="torch.func"):
        torch.func.grad(function)(*arguments)


def changed(t, index, value):
    t = t.clone()
    t[index] = value
    return t


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda t: [*t[:2], t[2][1:], t[3][1:], *t[4:]], {}, "vocabulary"),
        (lambda t: [x if i in (2, 3) else x[:2] for i, x in enumerate(t)], {}, "batch size"),
        (lambda t: [*t[:4], changed(t[4], (1, 2), 7), *t[5:]], {}, "targets"),
        (lambda t: [*t[:5], changed(t[5], 1, 5), t[6]], {}, "logit_lengths"),
        (lambda t: [t[0].repeat(1, 2, 1), *t[1:5], 2 * t[5], t[6]], {}, "logit_lengths"),
        (lambda t: [*t[:6], changed(t[6], 2, 1)], {}, "target_lengths"),
        (list, {"blank": 0}, "blank"),
        (list, {"durations": [0, 1]}, "durations"),
        (list, {"big_blank_durations": [2]}, "big.blank"),
        (list, {"hat": True}, "(?i)hat"),
        (lambda t: [x.to("meta") for x in t], {}, "device"),
    ],
)
def test_what_differs_is_named(device, change, options, message):
    arguments = joiner(device)
    batches = JointBatch(*arguments), JointBatch(*change(arguments), **options)
    for student, teacher in batches, batches[::-1]:
        with pytest.raises(RuntimeError, match=message) as refusal:
            joint_kl_loss(student, teacher)
        refusal.match("student|teacher")


def test_without_validation_other_labels_cost_nan(device):
    arguments = joiner(device)
    teacher = JointBatch(*arguments[:4], changed(arguments[4], (1, 2), 7), *arguments[5:])
    costs = joint_kl_loss(JointBatch(*arguments), teacher, reduction="none", validate=False)
    assert costs.isnan().tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"weights": "flat"}, ValueError, "weights is 'flat', but should be one of occupancy, uniform"),
        ({"reduction": "mean_volume"}, ValueError, "one of none, sum, mean, mean_cell"),
        *(
            ({"temperature": t}, RuntimeError, "temperature is .* positive")
            for t in (0, -1, math.nan, math.inf)
        ),
        ({"temperature": "hot"}, TypeError, "temperature is 'hot'"),
        ({"skip_threshold": "low"}, TypeError, "skip_threshold is 'low'"),
        ({"memory_budget": -1}, RuntimeError, "memory_budget is -1"),
        ({"student": {"ranges": torch.arange(2).expand(3, 7, 2)}}, RuntimeError, "ranges"),
    ],
)
def test_a_bad_option_is_named(options, kind, message):
    with pytest.raises(kind, match=message):
        on_tensors(**options)(*pair())


def test_logits_are_not_a_batch():
    with pytest.raises(TypeError, match="teacher is of type Tensor, but must be a JointBatch"):
        gornnt.joint_kl_loss(JointBatch(*joiner()), torch.zeros(3, 7, 5, 9))
