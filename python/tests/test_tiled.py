"""The tiled loss against the same joiner with its logits stored."""

import itertools

import gornnt
import pytest
import torch
from batches import assert_same, error, indices, step, stored_loss
from gornnt import tiled_rnnt_loss
from torch import nn
from torch.utils.checkpoint import checkpoint

FRAMES, LABELS = (9, 4, 7), (2, 5, 3)
SMALL = 30_000  # bytes: a few tiles


class Concatenating(nn.Module):
    """A joiner that cannot be fused. It notes how many rows each call has."""

    def __init__(self, vocab=12, hidden=16, dropout=0.0):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(6 + 5, hidden),
            nn.LayerNorm(hidden),
            nn.GELU(),
            nn.Dropout(dropout),
            nn.Linear(hidden, vocab),
        )
        self.rows = []

    def forward(self, encoder, predictor):
        self.rows.append(len(encoder))
        return self.layers(torch.cat([encoder, predictor], -1))


def problem(device="cpu", dtype=torch.float64, frames=FRAMES, labels=LABELS, **joiner):
    shapes = (len(frames), max(frames), 6), (len(frames), max(labels) + 1, 5)
    inputs = [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]
    return Concatenating(**joiner).to(device, dtype), [*inputs, *indices(device, frames, labels)]


def results(loss, joiner, arguments, **options):
    """The costs, and for an upstream gradient that differs by utterance, every gradient."""
    costs = loss(joiner, *arguments, **options)
    upstream = torch.arange(2, 2 + costs.numel()).to(costs).view_as(costs)
    return [costs.detach(), *torch.autograd.grad(costs, [*arguments[:2], *joiner.parameters()], upstream)]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"blank": 0, "reduction": "none", "clamp": 0.02},
        {"blank": 7, "reduction": "sum", "fastemit_lambda": 0.3, "delay_penalty": 0.1},
        {"hat": True, "clamp": 0.05, "reduction": "mean_volume"},
        {"hat": True, "rnnt_type": "constrained", "zero_infinity": True, "reduction": "none"},
        {"rnnt_type": "modified", "reduction": "none"},
        {"durations": [0, 1, 2], "sigma": 0.05, "clamp": 0.02, "fastemit_lambda": 0.1},
        {"durations": [0, 1], "hat": True, "blank": 0},
        {"durations": [1, 2], "omega": 1.0},
        {"durations": [0, 1], "omega": 0.5},
        {"big_blank_durations": [2, 3], "sigma": 0.05, "clamp": 0.05, "blank": -2},
        {"windows": torch.tensor([[u // 2, u + 2] for u in range(5)]).expand(3, 5, 2)},
    ],
    ids=lambda options: "-".join(options),
)
def test_variants(device, options):
    joiner, arguments = problem(device)
    torch.manual_seed(1)
    got = results(tiled_rnnt_loss, joiner, arguments, memory_budget=SMALL, skip_threshold=0, **options)
    assert len(joiner.rows) > 4
    torch.manual_seed(1)
    torch.testing.assert_close(got, results(stored_loss, joiner, arguments, **options), rtol=1e-9, atol=1e-11)


def test_tiles_hold_only_valid_cells():
    joiner, arguments = problem(dtype=torch.float32, vocab=500)
    with torch.no_grad():
        arguments[0][1, 4:] = arguments[1][0, 3:] = torch.nan
    loss, report = tiled_rnnt_loss(joiner, *arguments, memory_budget=400_000, return_report=True)
    assert report.cells.tolist() == report.computed.tolist() == [27, 24, 28] and not report.error_bound.any()
    assert sum(joiner.rows) == 27 + 24 + 28
    assert 23 < max(joiner.rows) < 400_000 / (500 * 4 * 4)
    assert all(g.isfinite().all() for g in torch.autograd.grad(loss, [*arguments[:2], *joiner.parameters()]))


@pytest.mark.parametrize(("hidden", "vocab"), [(16, 1000), (1000, 16)])
def test_a_step_keeps_to_the_budget(hidden, vocab):
    budget = 2 << 20
    joiner, arguments = problem(dtype=torch.float32, frames=(60,), labels=(29,), vocab=vocab, hidden=hidden)
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        tiled_rnnt_loss(joiner, *arguments, memory_budget=budget, skip_threshold=0).backward()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    peak = max(itertools.accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))
    # The lattice, the first tile and the gradients come on top. One array of all rows would take 7 MB.
    assert budget / 2 < peak < budget + (1 << 20)


def test_backward_computes_only_the_cells_that_matter(device):
    joiner, arguments = problem(device, torch.float32, frames=(60, 45), labels=(20, 25))
    with torch.no_grad():
        joiner.layers[-1].weight *= 30
    loss = tiled_rnnt_loss(joiner, *arguments)
    joiner.rows.clear()
    got = torch.autograd.grad(loss, [*arguments[:2], *joiner.parameters()])
    assert 0 < sum(joiner.rows) < 0.2 * (60 * 21 + 45 * 26)
    want = results(stored_loss, joiner.double(), [t.double() if t.requires_grad else t for t in arguments])
    assert max(error(2 * g, w) for g, w in zip(got, want[1:], strict=True)) < 1e-4


def test_random_numbers_are_the_same_in_backward(device):
    joiner, (*inputs, targets, frames, labels) = problem(device, frames=(9, 4), labels=(3, 2), dropout=0.3)

    def loss(*inputs, seed=1):
        torch.manual_seed(seed)
        # With this threshold a joiner that drew no random numbers would be called again on a few cells.
        return tiled_rnnt_loss(
            joiner, *inputs, targets, frames, labels, memory_budget=8000, skip_threshold=0.9
        )

    assert torch.autograd.gradcheck(loss, inputs, fast_mode=True)
    assert loss(*inputs) != loss(*inputs, seed=2)


def in_a_loop(joiner, arguments):
    loss = 0
    for head in (joiner, Concatenating().to(arguments[0])):
        loss += tiled_rnnt_loss(lambda e, p: head(e, p), *arguments)  # noqa: B023
    return loss


def with_an_adapter_switched(joiner, arguments):
    """Both adapters start from zero, so the logits are the same and only the gradient is not."""
    adapters = [nn.Sequential(nn.Linear(6, 2), nn.Linear(2, 12, False)).to(arguments[0]) for _ in range(2)]
    for adapter in adapters:
        nn.init.zeros_(adapter[1].weight)
    loss = tiled_rnnt_loss(lambda e, p: joiner(e, p) + adapters[0](e), *arguments)
    adapters.reverse()
    return loss


def under_functional_call(joiner, arguments):
    class Step(nn.Sequential):
        def forward(self):
            return tiled_rnnt_loss(self[0], *arguments)

    step = Step(joiner)
    return torch.func.functional_call(step, {name: 1.5 * p for name, p in step.named_parameters()}, ())


def with_an_update(joiner, arguments):
    loss = tiled_rnnt_loss(joiner, *arguments)
    joiner.layers[0].weight.data += 0.01
    return loss


def with_one_frame_changed(joiner, arguments):
    scale, frame = [1.0], arguments[0][2, 3].detach()
    loss = tiled_rnnt_loss(lambda e, p: joiner(torch.where(e == frame, scale[0] * e, e), p), *arguments)
    scale[0] = 2.0
    return loss


@pytest.mark.parametrize(
    "change",
    [in_a_loop, with_an_adapter_switched, under_functional_call, with_an_update, with_one_frame_changed],
)
def test_a_joiner_that_has_changed_by_backward_is_refused(device, change):
    loss = change(*problem(device, torch.float32))
    with pytest.raises(RuntimeError, match="the joiner has changed since forward.*lambda.*adapter"):
        loss.backward()


def test_a_joiner_that_does_not_repeat_itself_is_refused(device):
    joiner, arguments = problem(device, torch.float32)
    generator = torch.Generator(device).manual_seed(0)

    def noisy(e, p):
        return joiner(e * (torch.rand(e.shape, generator=generator, device=device) > 0.1), p)

    with pytest.raises(RuntimeError, match="other logits when it is called again.*a Generator of its own"):
        tiled_rnnt_loss(noisy, *arguments)
    with torch.no_grad():  # where no gradient is wanted, any mask will do
        assert tiled_rnnt_loss(noisy, *arguments).isfinite()
    nn.utils.spectral_norm(joiner.layers[0])
    with pytest.raises(RuntimeError, match="It changes Linear.weight_u at each call"):
        tiled_rnnt_loss(joiner, *arguments)


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_a_joiner_that_mixes_rows_is_refused(device, dropout):
    joiner, arguments = problem(device, torch.float32, dropout=dropout)
    joiner.layers[1] = nn.BatchNorm1d(16).to(device)
    with pytest.raises(RuntimeError, match="mixes rows, as batch norm does in training"):
        tiled_rnnt_loss(joiner, *arguments)
    joiner.eval()
    torch.testing.assert_close(*(results(f, joiner, arguments) for f in (tiled_rnnt_loss, stored_loss)))


def test_a_batch_of_millions_of_padded_cells():
    joiner, arguments = problem(dtype=torch.float32, frames=(2,) * 128, labels=(1,) * 128)
    padded = [nn.functional.pad(t, (0, 0, 0, n - 2)) for t, n in zip(arguments, (400, 101), strict=False)]
    with torch.no_grad():
        torch.testing.assert_close(
            tiled_rnnt_loss(joiner, *padded, *arguments[2:]), stored_loss(joiner, *arguments)
        )


def test_a_closure_and_its_hooks_get_the_gradient_once():
    joiner, arguments = problem()
    context = torch.randn(12, dtype=torch.float64, requires_grad=True)
    grads = []
    for loss in (tiled_rnnt_loss, stored_loss):
        offset = context.tanh()
        offset.register_hook(lambda grad: 3 * grad)
        cost = loss(lambda e, p, offset=offset: joiner(e, p) + offset * context, *arguments)
        grads.append(torch.autograd.grad(cost, context))
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(device, dtype):
    joiner, arguments = problem(device, torch.float32, frames=(15, 10), labels=(9, 8))
    want = results(stored_loss, joiner, arguments)
    with torch.autocast(device, dtype):
        loss = tiled_rnnt_loss(joiner, *arguments, memory_budget=SMALL // 4)
    got = [loss.detach(), *torch.autograd.grad(2 * loss, [*arguments[:2], *joiner.parameters()])]
    assert len(joiner.rows) > 30 and all(t.dtype == torch.float32 for t in got)
    errors = [error(g, w.double()) / torch.finfo(dtype).eps for g, w in zip(got, want, strict=True)]
    assert 0.01 < max(errors) < 3


@pytest.mark.parametrize("hat", [False, True])
def test_masked_and_large_logits(hat):
    joiner, arguments = problem()
    offsets = torch.full((12,), 500.0, dtype=torch.float64)
    offsets[[0, 6, 7]], offsets[-1] = -torch.inf, 0 if hat else 500

    def masked(encoder, predictor):
        return joiner(encoder, predictor) + offsets

    got, want = (
        step(lambda *a, f=f: f(masked, *a, hat=hat), arguments) for f in (tiled_rnnt_loss, stored_loss)
    )
    torch.testing.assert_close(got, want)


def test_a_vocabulary_of_the_blank_and_one_label():
    joiner, arguments = problem(vocab=2)
    arguments[2] = torch.zeros_like(arguments[2])
    torch.testing.assert_close(*(results(f, joiner, arguments) for f in (tiled_rnnt_loss, stored_loss)))


def test_what_is_not_finite_reaches_its_utterance_alone():
    joiner, arguments = problem()
    costs = tiled_rnnt_loss(joiner, *arguments, reduction="none", clamp=0.1, skip_threshold=1)
    (grad,) = torch.autograd.grad(costs, arguments[0], torch.tensor([1, torch.inf, 1]).double())
    assert grad.flatten(1).isfinite().all(1).tolist() == [True, False, True]
    with torch.no_grad():
        arguments[0][2, 5] = torch.nan
    costs, grad, _ = step(lambda *a: tiled_rnnt_loss(joiner, *a, reduction="none"), arguments)
    assert costs.isnan().tolist() == grad.flatten(1).isnan().any(1).tolist() == [False, False, True]


@pytest.mark.parametrize(
    ("index", "place", "value"), [(2, (1, 0), 11), (2, (1, 0), 99), (3, 1, 99), (4, 1, -2)]
)
def test_without_validation(index, place, value):
    joiner, arguments = problem()
    arguments[index][place] = value
    costs, grad, _ = step(lambda *a: tiled_rnnt_loss(joiner, *a, validate=False, reduction="none"), arguments)
    assert costs.isnan().tolist() == [False, True, False]
    assert grad.flatten(1).ne(0).any(1).tolist() == [True, False, True]


def test_targets_of_any_width_with_any_padding():
    joiner, (encoder, predictor, targets, frames, labels) = problem()
    want = tiled_rnnt_loss(joiner, encoder, predictor, targets, frames, labels)
    targets[0, 2:] = -100
    wide, long = nn.functional.pad(targets, (0, 4), value=-100), nn.functional.pad(predictor, (0, 0, 0, 3))
    assert_same(tiled_rnnt_loss(joiner, encoder, predictor, wide, frames, labels), want)
    torch.testing.assert_close(tiled_rnnt_loss(joiner, encoder, long, targets, frames, labels), want)


def test_modes_of_autograd_and_the_compiler():
    joiner, arguments = problem()
    want = results(tiled_rnnt_loss, joiner, arguments)
    with torch.inference_mode():
        assert_same(tiled_rnnt_loss(joiner, *arguments), want[0])
    loss = tiled_rnnt_loss(joiner, *arguments)
    assert_same(*(torch.autograd.grad(loss, arguments[0], retain_graph=True) for _ in range(2)))
    with pytest.raises(RuntimeError, match="differentiated twice"):
        torch.autograd.grad(loss, arguments[0], create_graph=True)
    assert_same(
        results(lambda *a: checkpoint(tiled_rnnt_loss, *a, use_reentrant=False), joiner, arguments), want
    )
    assert_same(results(torch.compile(tiled_rnnt_loss, backend="eager"), joiner, arguments), want)


@pytest.mark.parametrize(
    ("index", "spoil", "options", "message"),
    [
        (0, lambda f: lambda e, p: f(e, p)[None], {}, r"returned shape \(1, 23, 12\) for 23 rows"),
        (0, lambda f: lambda e, p: f(e, p).long(), {}, "returned torch.int64"),
        (1, lambda t: t[0], {}, "encoder_out has 2 dim"),
        (2, lambda t: t[:2], {}, "predictor_out has batch size 2"),
        (3, lambda t: t + 20, {}, r"targets\[0, 0\] is 2\d, outside the vocabulary of 12"),
        (3, lambda t: t * 0 + 10, {"big_blank_durations": [2]}, r"targets\[0, 0\] is 10, which is a blank"),
        (3, lambda t: t.float(), {}, "targets has type float32"),
        (3, lambda t: t[:, :4], {}, r"target_lengths\[1\] is 5"),
        (4, lambda t: t + 1, {}, r"logit_lengths\[0\] is 10"),
        (5, lambda t: t[:2], {}, "batch size"),
        (0, lambda f: f, {"blank": 12}, "blank is 12, outside the vocabulary of 12"),
        (0, lambda f: f, {"sigma": 0.1}, "sigma needs durations"),
        (0, lambda f: f, {"skip_threshold": 2}, "skip_threshold is 2"),
        (0, lambda f: f, {"memory_budget": -1}, "memory_budget is -1"),
    ],
)
def test_refusals(index, spoil, options, message):
    joiner, arguments = problem()
    arguments = [joiner, *arguments]
    arguments[index] = spoil(arguments[index])
    with pytest.raises(RuntimeError, match=message):
        gornnt.tiled_rnnt_loss(*arguments, **options)


def test_a_joiner_out_of_its_place_is_named():
    joiner, (encoder, predictor, *indices) = problem()
    with pytest.raises(TypeError, match="joiner, the first argument, is of type Tensor"):
        tiled_rnnt_loss(encoder, predictor, joiner, *indices)
