"""The custom operators, and torch.compile."""

import itertools
from functools import partial

import gornnt
import pytest
import torch
from batches import assert_same, batch, joiner, step
from gornnt._binding import native, steps
from gornnt._binding.forms import JOINER, LOGITS
from gornnt._ops import operators
from gornnt._options import Options
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

SHAPES = [
    {"frames": (7, 4, 6), "labels": (2, 4, 3)},
    {"frames": (11, 10), "labels": (5, 1)},
    {"frames": (13, 2, 5, 3), "labels": (6, 0, 1, 2)},
]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("name", "make", "options"),
    [
        ("loss", batch, Options(reduction="mean")),
        ("loss", partial(batch, dtype=torch.float64, extra=2), Options(durations=[0, 1])),
        ("joint_loss", joiner, Options(big_blank_durations=[2])),
        ("joint_loss_and_report", joiner, Options(activation="relu")),
        ("joint_align", joiner, Options()),
        ("joint_align_labels", joiner, Options()),
        ("align_labels", batch, Options()),
        ("joint_posteriors", joiner, Options()),
        ("align", batch, Options()),
        ("posteriors", batch, Options(hat=True)),
    ],
)
def test_opcheck(device, name, make, options):
    *inputs, targets, frames, labels = make(device)
    if "loss" not in name:
        inputs = [t.detach() for t in inputs]
    arguments = inputs, *operators.pack((targets, frames, labels, None, None), None, options)
    results = torch.library.opcheck(getattr(torch.ops.gornnt, name).default, arguments)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(("form", "make"), [(LOGITS, batch), (JOINER, joiner)], ids=["logits", "joiner"])
def test_the_states_formula_is_the_librarys(form, make):
    for dtype in (torch.float16, torch.float64):
        for o in (Options(), Options(durations=[0, 1, 2]), Options(big_blank_durations=[2])):
            *inputs, targets, frames, labels = make(dtype=dtype, extra=3)
            indices = targets, frames, labels, None, None
            problem = native.Problem(form, inputs, indices, o)
            size = native.workspace_size(problem.set_inputs(inputs))[0]
            assert size == steps.state_bytes(form, inputs, indices, o)


@pytest.mark.parametrize(("frames", "labels"), [(8192, 2046), (8192, 2047), (30_000, 700), (130_000, 50_000)])
def test_the_formula_holds_for_long_lattices(frames, labels):
    options = [Options(), Options(durations=[0, 1, 4]), Options(rnnt_type="constrained")]
    if frames * labels < 2**30:  # these store the whole lattice
        options += [Options(skip_threshold=0.0), Options(durations=[0, 17])]
    for dtype in (torch.bfloat16, torch.float64):
        inputs = [torch.empty(shape, dtype=dtype) for shape in ((2, frames, 1), (2, labels + 1, 1), (9, 1))]
        targets, lengths = torch.empty(2, labels, dtype=torch.int32), torch.empty(2, dtype=torch.int32)
        for o, ranges in itertools.product(options, (None, torch.empty(2, frames, 5, dtype=torch.int32))):
            indices = targets, lengths, lengths, None, ranges
            problem = native.Problem(JOINER, inputs, indices, o)
            size = native.workspace_size(problem.set_inputs(inputs))[0]
            assert size == steps.state_bytes(JOINER, inputs, indices, o)


@pytest.mark.parametrize(
    ("loss", "make"),
    [
        (gornnt.RNNTLoss(blank=0, clamp=0.1), batch),
        (partial(gornnt.tdt_loss, durations=[0, 1, 2], sigma=0.05), partial(batch, extra=3)),
        (partial(gornnt.joint_rnnt_loss, reduction="none"), joiner),
    ],
    ids=["regular", "tdt", "joiner"],
)
def test_one_graph_serves_changing_shapes(device, loss, make):
    compiled = torch.compile(lambda *a: loss(*a), backend="aot_eager", fullgraph=True, dynamic=True)
    for shape in SHAPES:
        arguments = make(device, **shape)
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_same(step(compiled, arguments), step(loss, arguments))


def test_inductor(device):
    def loss(logits, *rest):
        return gornnt.rnnt_loss(logits.transpose(1, 2), *rest)

    compiled = torch.compile(loss, fullgraph=True)
    for shape in SHAPES:
        logits, *rest = batch(device, **shape)
        arguments = [logits.detach().transpose(1, 2).contiguous().requires_grad_(), *rest]
        assert_same(step(compiled, arguments), step(loss, arguments))
    with pytest.raises(RuntimeError, match=r"logit_lengths\[0\] is 14"):
        compiled(arguments[0], arguments[1], arguments[2] + 1, arguments[3])


def test_compiled_module_with_autocast_and_dropout(device):
    encoder, predictor, _, _, *rest = joiner(device)
    module = gornnt.JointRNNTLoss(8, 9, dropout=0.2).to(device)
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    results = []
    for function, seed in ((module, 1), (compiled, 1), (compiled, 2)):
        torch.manual_seed(seed)
        with torch.autocast(device, torch.bfloat16):
            results.append(step(function, [encoder, predictor, *rest]))
    assert_same(results[1], results[0])
    assert results[2][0] != results[0][0]


def test_compiled_report_and_new_options(device):
    encoder, predictor, _, _, *rest = joiner(device)
    module = gornnt.JointRNNTLoss(8, 9, activation="leaky_relu", negative_slope=0.3, return_report=True)
    results = []
    for function in (module.to(device), torch.compile(module, backend="aot_eager", fullgraph=True)):
        loss, report = function(encoder, predictor, *rest)
        assert isinstance(report, gornnt.Report)
        results.append([loss, *report, *torch.autograd.grad(loss, [encoder, *module.parameters()])])
    assert_same(*results)


@pytest.mark.parametrize(
    ("functions", "make"),
    [((gornnt.align, gornnt.posteriors), batch), ((gornnt.joint_align, gornnt.joint_posteriors), joiner)],
    ids=["logits", "joiner"],
)
def test_compiled_decoding(functions, make):
    def decode(*arguments):
        return *functions[0](*arguments), *functions[1](*arguments)

    arguments = make()
    assert_same(torch.compile(decode, backend="aot_eager", fullgraph=True)(*arguments), decode(*arguments))


def test_what_needs_the_host_is_marked_to_stay_out_of_cuda_graphs():
    """test_gpu.py runs these in a graph. Here the tensors are fake."""
    if not hasattr(torch.Tag, "cudagraph_unsafe"):
        pytest.skip("this PyTorch makes no CUDA graph of a program that has CPU tensors")

    def operators(**options):
        with FakeTensorMode():
            logits, targets = (
                torch.empty(2, 4, 3, 9, device="cuda"),
                torch.empty(2, 2, dtype=torch.int32, device="cuda"),
            )
            lengths = torch.empty(2, dtype=torch.int32), torch.empty(2, dtype=torch.int32)
            graph = make_fx(lambda *a: gornnt.tdt_loss(*a, durations=[0, 1], **options))(
                logits, targets, *lengths
            ).graph
        ours = [node.target for node in graph.nodes if str(node.target).startswith("gornnt")]
        return [(op.name(), torch.Tag.cudagraph_unsafe in op.tags) for op in ours]

    assert operators() == [*2 * [("gornnt::to_device_of", True)], ("gornnt::loss", False)]
    assert operators(omega=0.5)[-1] == ("gornnt::seeded_loss", True)


def test_meta_tensors():
    costs, grad = step(gornnt.rnnt_loss, batch("meta", torch.bfloat16), reduction="none")
    assert (costs.shape, costs.dtype, grad.shape) == ((3,), torch.float32, (3, 7, 5, 9))


def test_a_meta_tensor_among_real_ones_is_refused():
    arguments = joiner()
    arguments[2] = arguments[2].to("meta")
    with pytest.raises(RuntimeError, match="weight is on meta, but encoder_out is on cpu"):
        gornnt.joint_rnnt_loss(*arguments)
    logits, targets, *lengths = batch()
    with pytest.raises(RuntimeError, match="targets is on meta"):
        gornnt.align(logits, targets.to("meta"), *lengths)
