"""Packed, ranged and sliced logits against the padded ones, gradients in place, and lattice_loss."""

import io
from functools import partial

import gornnt
import pytest
import torch
from batches import assert_same, batch, error, in_float64, indices, joiner, step
from gornnt._binding import native, steps
from gornnt._binding.forms import JOINER, LOGITS, SCORES
from gornnt._options import Options
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

LOSSES = {
    "regular": partial(gornnt.rnnt_loss, fastemit_lambda=0.1, delay_penalty=0.1),
    "constrained": partial(gornnt.rnnt_loss, rnnt_type="constrained", hat=True),
    "tdt": partial(gornnt.tdt_loss, durations=[0, 1]),
    "multiblank": partial(gornnt.multiblank_loss, big_blank_durations=[2]),
}
each_loss = pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
SHAPE = {"frames": (7, 5, 6), "labels": (2, 4, 3)}


def pack(x, frames, labels):
    return torch.cat([rows[:t, : u + 1].flatten(0, 1) for rows, t, u in zip(x, frames, labels, strict=True)])


def even_ranges(frames, labels, width=3):
    """Ranges that follow an even pace through the labels."""
    t = torch.arange(int(frames.max()), device=frames.device)
    starts = t * labels[:, None] // frames[:, None]
    return starts.minimum((labels[:, None] + 1 - width).clamp(min=0))[..., None] + t[:width]


def within(logits, ranges):
    return logits.take_along_dim(ranges[..., None], 2)


def masked(logits, ranges):
    """The padded logits that mean the same: a row of -inf has no arcs."""
    u = torch.arange(logits.shape[2], device=logits.device)
    return logits.masked_fill(((u < ranges[..., :1]) | (u > ranges[..., -1:]))[..., None], -torch.inf)


def leaf(t):
    return t.detach().requires_grad_()


def scores(device="cpu", dtype=torch.float64, frames=(7, 5, 6), labels=(2, 4, 3)):
    shapes = [(len(frames), max(frames), max(labels) + extra) for extra in (1, 0)]
    arcs = [(1 + torch.randn(shape)).to(device, dtype).requires_grad_() for shape in shapes]
    return [*arcs, *indices(device, frames, labels)[1:]]


@each_loss
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_packed(device, loss, reduction):
    logits, *rest = batch(device, **SHAPE)
    costs, grad = step(loss, [logits, *rest], reduction=reduction)
    got = step(loss, [leaf(pack(logits, *rest[1:])), *rest], reduction=reduction)
    assert_close(got, [costs, pack(grad, *rest[1:])])


def test_packed_alignments_and_posteriors(device):
    logits, *rest = batch(device)
    packed = pack(logits, *rest[1:])
    assert_close(gornnt.align(packed, *rest), gornnt.align(logits, *rest))
    want = [pack(t, *rest[1:]) for t in gornnt.posteriors(logits, *rest)]
    assert_close(list(gornnt.posteriors(packed, *rest)), want)


@each_loss
def test_ranges(device, loss):
    logits, *rest = batch(device, **SHAPE)
    ranges = even_ranges(*rest[1:])
    costs, grad = step(loss, [leaf(masked(logits, ranges)), *rest], reduction="none")
    assert costs.isfinite().all() and not torch.allclose(costs, loss(logits, *rest, reduction="none"))
    got = step(loss, [leaf(within(logits, ranges)), *rest], reduction="none", ranges=ranges.cpu().int())
    assert_close(got, [costs, within(grad, ranges)])


@pytest.mark.parametrize("options", [{}, {"durations": [0, 1]}], ids=["regular", "tdt"])
def test_the_joiners_ranges(device, options):
    arguments = encoder, predictor, weight, bias, *rest = joiner(device, **SHAPE)
    options = {"ranges": (ranges := even_ranges(*rest[1:])), **options}

    def logits(encoder, predictor):
        return functional.linear(torch.tanh(encoder + predictor), weight, bias)

    pruned = within(logits(encoder[:, :, None], predictor[:, None]), ranges)
    stored = (gornnt.tdt_loss if "durations" in options else gornnt.rnnt_loss)(pruned, *rest, **options)
    want = [stored, *torch.autograd.grad(stored, arguments[:4])]
    cells = ((ranges <= rest[2][:, None, None]).sum(2) * (torch.arange(7).to(device) < rest[1][:, None])).sum(
        1
    )
    for loss, report in (
        gornnt.joint_rnnt_loss(*arguments, **options, return_report=True),
        gornnt.tiled_rnnt_loss(logits, encoder, predictor, *rest, **options, return_report=True),
    ):
        assert_close([loss, *torch.autograd.grad(loss, arguments[:4])], want)
        assert_same(report.cells, cells)
    assert_close(gornnt.joint_align(*arguments, **options), gornnt.align(pruned, *rest, **options))
    assert_close(gornnt.joint_posteriors(*arguments, **options), gornnt.posteriors(pruned, *rest, **options))


def test_ranged_alignments_and_posteriors(device):
    logits, *rest = batch(device, **SHAPE)
    ranges = even_ranges(*rest[1:])
    for decode in (gornnt.align, gornnt.posteriors):
        assert_close(
            decode(within(logits, ranges), *rest, ranges=ranges), decode(masked(logits, ranges), *rest)
        )


def test_modules_take_ranges():
    encoder, predictor, _, _, *rest = joiner(**SHAPE)
    module, ranges = gornnt.JointRNNTLoss(8, 9), even_ranges(*rest[1:])
    logits = within(module.linear(torch.tanh(encoder[:, :, None] + predictor[:, None])), ranges)
    want = gornnt.rnnt_loss(logits, *rest, ranges=ranges)
    assert_close(module(encoder, predictor, *rest, ranges=ranges), want)
    assert_same(gornnt.RNNTLoss()(logits, *rest, ranges=ranges), want)
    if hasattr(torch.jit, "script"):  # the newest PyTorch has no TorchScript
        assert_same(torch.jit.script(gornnt.RNNTLoss())(logits, *rest, ranges=ranges), want)


def test_bad_layouts_are_named(device):
    logits, *rest = batch(device, **SHAPE)
    with pytest.raises(RuntimeError, match="logits has 69 rows, but packed logits must have 70"):
        gornnt.rnnt_loss(pack(logits, *rest[1:])[1:], *rest)
    ranges = even_ranges(*rest[1:])
    pruned = within(logits, ranges)
    with pytest.raises(RuntimeError, match=r"ranges has shape \(3, 7, 3\)"):
        gornnt.rnnt_loss(logits, *rest, ranges=ranges)
    with pytest.raises(RuntimeError, match="ranges has type .*float32"):
        gornnt.rnnt_loss(pruned, *rest, ranges=ranges.float())
    with pytest.raises(TypeError, match="ranges is of type list"):
        gornnt.rnnt_loss(pruned, *rest, ranges=ranges.tolist())
    ranges[1, 2, 1] += 1
    encoder, predictor = joiner(device, **SHAPE, hidden=9)[:2]
    for call in (
        partial(gornnt.rnnt_loss, pruned),
        partial(gornnt.tiled_rnnt_loss, torch.add, encoder, predictor),
    ):
        with pytest.raises(RuntimeError, match=r"ranges\[1, 2, 1\] is"):
            call(*rest, ranges=ranges)
        costs = call(*rest, ranges=ranges, validate=False, reduction="none")
        assert costs.isnan().tolist() == [False, True, False]


VIEWS = {
    "frames": lambda x: torch.cat([x, x], 1)[:, : x.shape[1]],
    "vocabulary": lambda x: functional.pad(x, (1, 2))[..., 1:-2],
    "time first": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
}


def allocated(function):
    """The most bytes that one of its allocations takes on the CPU, and its result."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as p:
        result = function()
    return max(event.self_cpu_memory_usage for event in p.events()), result


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("layout", ["padded", "packed", "ranged"])
def test_sliced_logits_are_read_where_they_lie(device, monkeypatch, layout, view, inplace):
    logits, *rest = batch(device, **SHAPE)
    ranges = even_ranges(*rest[1:]) if layout == "ranged" else None
    if layout != "padded":
        logits = pack(logits, *rest[1:]) if layout == "packed" else within(logits, ranges)
    want = step(gornnt.rnnt_loss, [leaf(logits), *rest], ranges=ranges)
    sliced, read, call = leaf(view(logits)), [], native.call
    monkeypatch.setattr(native, "call", lambda name, p, *a: read.append(p.logits.data) or call(name, p, *a))
    assert_close(step(gornnt.rnnt_loss, [sliced, *rest], ranges=ranges, inplace=inplace), want)
    assert (read == [sliced.data_ptr()] * 2) == (sliced.stride(-1) == 1)


def test_saved_logits_may_come_back_with_other_strides():
    logits, *rest = batch()
    want = step(gornnt.rnnt_loss, [logits, *rest])
    for given, unpack in ((VIEWS["frames"](logits), torch.Tensor.contiguous), (logits, VIEWS["time first"])):
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: t, lambda t, f=unpack: f(t) if t.dim() == 4 else t
        ):
            assert_close(step(gornnt.rnnt_loss, [leaf(given), *rest]), want)


@each_loss
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_in_place(device, loss, dtype):
    logits, *rest = batch(device, dtype, **SHAPE)
    want, before = step(loss, [logits, *rest]), logits.detach().clone()
    cost = loss(logits, *rest, inplace=True)
    assert_same(logits.detach(), before)
    (grad,) = torch.autograd.grad(cost, logits, retain_graph=True)
    assert_same([cost.detach(), grad], want)
    assert grad.data_ptr() == logits.data_ptr()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        cost.backward()


def test_in_place_allocates_nothing_like_the_logits():
    x, *rest = batch(vocab=500)
    layer = torch.nn.Linear(4, 500)
    for inplace in (False, True):
        logits = layer(x.detach()[..., :4])
        size, _ = allocated(lambda z=logits, i=inplace: gornnt.RNNTLoss(inplace=i)(z, *rest).backward())
        assert (size < logits.nbytes / 10) == inplace


def test_in_place_leaves_the_rest_of_a_slice_alone(device):
    whole, *rest = batch(device, extra=3)
    before = whole.detach().clone()
    torch.autograd.grad(gornnt.rnnt_loss(whole[..., :9], *rest, inplace=True), whole)
    assert_same(whole.detach()[..., 9:], before[..., 9:])


def test_autograd_notices_logits_that_it_still_needs(device):
    x, *rest = batch(device)

    def loss(x, inplace=True):
        return gornnt.rnnt_loss(x.tanh(), *rest, inplace=inplace)  # tanh saves its output

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss(x).backward()
    # It would not notice under checkpointing, so there the logits are spared.
    want = step(loss, [x], inplace=False)
    assert_same(step(partial(checkpoint, loss, use_reentrant=False), [x]), want)


def test_rows_that_overlap_are_read_but_not_written():
    logits, *rest = batch()
    shared = logits[:1].expand_as(logits)
    assert_same(gornnt.rnnt_loss(shared, *rest), gornnt.rnnt_loss(shared.contiguous(), *rest))
    with pytest.raises(RuntimeError, match="rows may overlap"):
        gornnt.rnnt_loss(shared, *rest, inplace=True).backward()


def sum_over_paths(blank, label, frames, labels):
    costs = []
    for b, (last_frame, last_column) in enumerate(zip((frames - 1).tolist(), labels.tolist(), strict=True)):
        alpha = {(0, 0): blank.new_zeros(())}
        for t in range(last_frame + 1):
            for u in range(t == 0, last_column + 1):
                arcs = [alpha[t - 1, u] + blank[b, t - 1, u]] if t else []
                arcs += [alpha[t, u - 1] + label[b, t, u - 1]] if u else []
                alpha[t, u] = torch.stack(arcs).logsumexp(0)
        costs.append(-alpha[last_frame, last_column] - blank[b, last_frame, last_column])
    return torch.stack(costs)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_lattice_loss(device, dtype):
    arguments = scores(device, dtype)
    arguments[1].detach()[0, 2, 1] = -torch.inf
    costs, *grads = step(gornnt.lattice_loss, arguments, reduction="none")
    want = step(sum_over_paths, in_float64(arguments))
    assert (costs < 0).all() and error(costs, want[0]) < 1e-6
    assert_close([g.cpu() for g in grads], [g.to(dtype) for g in want[1:]])


@pytest.mark.parametrize("rnnt_type", ["regular", "modified", "constrained"])
def test_lattice_loss_has_the_variants(device, rnnt_type):
    logits, targets, *lengths = batch(device, torch.float64, **SHAPE)
    options = {
        "rnnt_type": rnnt_type,
        "delay_penalty": 0.1,
        "fastemit_lambda": 0.2,
        "reduction": "mean_volume",
    }
    options["windows"] = torch.arange(4)[:, None] + torch.tensor([0, 3]).expand(3, 4, 2)

    def loss(logits):
        log_probs = logits.log_softmax(3)
        label = log_probs[:, :, :-1].take_along_dim(targets.long()[:, None, :, None], 3)[..., 0]
        return gornnt.lattice_loss(log_probs[..., -1], label, *lengths, **options)

    assert_close(step(loss, [logits]), step(gornnt.rnnt_loss, [logits, targets, *lengths], **options))


def test_lattice_loss_with_one_gradient_or_no_labels(device):
    blank, label, *lengths = scores(device)
    want = step(gornnt.lattice_loss, [blank, label, *lengths])
    assert_same(step(gornnt.lattice_loss, [blank.detach(), label, *lengths]), want[::2])
    blank, label, *lengths = scores(device, frames=(3, 3), labels=(0, 0))
    got = step(gornnt.lattice_loss, [blank, label, *lengths], reduction="sum")
    assert_close(got, [-blank.sum(), -torch.ones_like(blank), label])


@pytest.mark.parametrize(
    ("place", "change", "message"),
    [
        (0, lambda t: t[0], "blank_scores has 2 dimension"),
        (1, lambda t: t[..., :3], r"label_scores has shape \(3, 7, 3\)"),
        (1, torch.Tensor.float, "label_scores has type float32"),
        (1, lambda t: t.to("meta"), "label_scores is on meta"),
        (3, lambda t: t + 1, r"target_lengths\[1\] is 5"),
    ],
)
def test_bad_scores_are_named(place, change, message):
    arguments = scores()
    arguments[place] = change(arguments[place])
    with pytest.raises(RuntimeError, match=message):
        gornnt.lattice_loss(*arguments)


def calls(device, shape):
    """For each layout, its form and its inputs and indices."""
    (logits, *rest), fused = batch(device, **shape), joiner(device, **shape)
    ranges, arcs = even_ranges(*rest[1:]), scores(device, **shape)
    return {
        "packed": (LOGITS, [leaf(pack(logits, *rest[1:]))], [*rest, None, None]),
        "ranged": (LOGITS, [leaf(within(logits, ranges))], [*rest, None, ranges]),
        "joiner": (JOINER, fused[:4], [*fused[4:], None, ranges]),
        "scores": (SCORES, arcs[:2], [None, *arcs[2:], None, None]),
    }


def test_the_states_formula_is_the_librarys():
    for form, inputs, index in calls("cpu", SHAPE).values():
        size = native.workspace_size(native.Problem(form, inputs, index, Options()).set_inputs(inputs))[0]
        assert size == steps.state_bytes(form, inputs, index, Options())


class Objective(torch.nn.Module):
    def forward(self, packed, pruned, encoder, predictor, weight, bias, blank, label, ranges, *rest):
        return (
            gornnt.rnnt_loss(packed * 1, *rest, reduction="none", inplace=True)
            + gornnt.tdt_loss(pruned, *rest, ranges=ranges, durations=[0, 1])
            + gornnt.rnnt_loss(pruned[..., :-1], *rest, ranges=ranges)
            + gornnt.joint_rnnt_loss(encoder, predictor, weight, bias, *rest, ranges=ranges)
            + gornnt.lattice_loss(blank, label, *rest[1:])
            + gornnt.posteriors(packed, *rest).label.square().sum()
        )


def objectives_arguments(device, shape):
    layouts = calls(device, shape)
    *rest, _, ranges = layouts["ranged"][2]
    return [*(t for _, inputs, _ in layouts.values() for t in inputs), ranges, *rest]


def test_one_graph_serves_changing_shapes(device):
    torch.compiler.reset()
    compiled = torch.compile(Objective(), backend="aot_eager", fullgraph=True, dynamic=True)
    for i, shape in enumerate(
        [{"frames": (7, 5, 6, 7), "labels": (2, 5, 3, 1)}, {"frames": (11, 10), "labels": (6, 1)}]
    ):
        arguments = objectives_arguments(device, shape)
        with torch._dynamo.config.patch(error_on_recompile=i > 0):
            assert_close(step(compiled, arguments), step(Objective(), arguments))


def test_an_exported_program_keeps_its_layouts():
    arguments, file = objectives_arguments("cpu", SHAPE), io.BytesIO()
    torch.export.save(torch.export.export(Objective(), tuple(arguments)), file)
    file.seek(0)
    assert_close(torch.export.load(file).module()(*arguments), Objective()(*arguments))
