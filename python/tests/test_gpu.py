"""What only a real GPU can show: streams, graphs, waits and memory."""

from contextlib import nullcontext

import gornnt
import pytest
import torch
from batches import assert_same, batch, error, in_float64, indices, joiner, run_python, step
from gornnt import rnnt_loss
from torch.utils.flop_counter import FlopCounterMode


def test_side_stream(gpu):
    logits, *rest = batch(gpu)
    want, late, stream = step(rnnt_loss, [logits, *rest]), torch.zeros_like(logits), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)  # work on another stream would see zeros
        late.copy_(logits.detach())
        got = step(rnnt_loss, [late.requires_grad_(), *rest], validate=False)
        assert not stream.query(), "validate=False waited for the stream"
    stream.synchronize()
    assert_same(got, want)


def test_graph_replays_with_new_inputs(gpu):
    static, graph = batch(gpu), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = step(rnnt_loss, static, reduction="none")
    fresh = batch(gpu, frames=(3, 7, 5), labels=(4, 0, 1))
    for old, new in zip(static, fresh, strict=True):
        old.detach().copy_(new.detach())
    graph.replay()
    assert_same(got, step(rnnt_loss, fresh, reduction="none"))
    static[2][1] = 99
    graph.replay()
    assert got[0].isnan().tolist() == [False, True, False] and not got[1][1].any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_small_joiners_graph_replays_with_new_lengths(gpu, dtype):
    static, graph = joiner(gpu, dtype), torch.cuda.CUDAGraph()
    step(gornnt.joint_rnnt_loss, static)
    with torch.cuda.graph(graph):
        got = step(gornnt.joint_rnnt_loss, static, reduction="none")
    fresh = joiner(gpu, dtype, frames=(3, 7, 5), labels=(4, 0, 1))
    for old, new in zip(static, fresh, strict=True):
        old.detach().copy_(new.detach())
    graph.replay()
    assert_same(got, step(gornnt.joint_rnnt_loss, fresh, reduction="none"))


def test_each_replay_has_a_new_dropout_mask_which_backward_shares(gpu):
    static, graph, costs = joiner(gpu, torch.float64), torch.cuda.CUDAGraph(), set()
    options = {"dropout": 0.5, "activation": "identity", "reduction": "sum"}
    step(gornnt.joint_rnnt_loss, static, **options)
    with torch.cuda.graph(graph):
        cost, _, _, _, bias_gradient = step(gornnt.joint_rnnt_loss, static, **options)
    for _ in range(4):
        graph.replay()
        costs.add(cost.item())
        # A row's gradient sums to 0 only if backward finds the logits that forward normalised.
        assert bias_gradient.sum().abs() < 1e-9 < bias_gradient.norm()
    assert len(costs) == 4


def test_a_joiners_first_step_can_be_captured_though_it_checks_the_blas(gpu):
    run_python("""
import warnings, torch, gornnt
from batches import assert_same, joiner, step
warnings.simplefilter("error", RuntimeWarning)
arguments, graph = joiner("cuda", torch.float32), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    got = step(gornnt.joint_rnnt_loss, arguments)
graph.replay()
assert_same(got, step(gornnt.joint_rnnt_loss, arguments))
""")


def test_first_call_of_a_process_can_be_captured(gpu):
    run_python("""
import torch, gornnt
from batches import assert_same, batch
arguments, graph = batch("cuda"), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    cost = gornnt.rnnt_loss(*arguments)
graph.replay()
assert_same(cost, gornnt.rnnt_loss(*arguments))
""")


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_what_cannot_be_captured_is_refused(gpu):
    fused, plain = (
        joiner(gpu, frames=(2000, 4, 6), labels=(400, 2, 1), vocab=500, hidden=64),
        batch(gpu, extra=2),
    )
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        with pytest.raises(RuntimeError, match="joiner this large cannot be captured"):
            gornnt.joint_rnnt_loss(*fused)
        with pytest.raises(RuntimeError, match="tiled loss cannot be captured"):
            gornnt.tiled_rnnt_loss(torch.add, *fused[:2], *fused[4:])
        with pytest.raises(RuntimeError, match="omega"):
            gornnt.tdt_loss(*plain, durations=[0, 1], omega=0.5)


@pytest.mark.parametrize("options", [{}, {"omega": 0.5}], ids=["lengths on the CPU", "and omega"])
def test_reduce_overhead(gpu, options):
    def loss(logits, *rest):
        return gornnt.tdt_loss(logits * 2, *rest, durations=[0, 1, 2], **options) * 3

    torch.compiler.reset()
    compiled, lattices = torch.compile(loss, mode="reduce-overhead", fullgraph=True), set()
    for i in range(16):
        logits, targets, frames, labels = batch(gpu, frames=(7, 4 + i % 3, 6), labels=(2, 4, i % 4), extra=3)
        arguments = [logits, targets, frames.cpu(), labels.cpu()]
        torch.compiler.cudagraph_mark_step_begin()
        got = [t.clone() for t in step(compiled, arguments)]
        is_regular = not got[1][..., -3:].any()
        lattices.add(is_regular)
        want = step(
            lambda x, *r, o=float(is_regular): gornnt.tdt_loss(x * 2, *r, durations=[0, 1, 2], omega=o) * 3,
            arguments,
        )
        torch.testing.assert_close(got, want)
    assert lattices == ({False, True} if options else {False})


@pytest.mark.parametrize("as_operator", [False, True])
@pytest.mark.parametrize("width", [4, 10_000])
def test_pinned_indices_are_read_at_the_time_of_the_call(gpu, as_operator, width):
    logits, *rest = batch(gpu)
    rest[0] = torch.nn.functional.pad(rest[0], (0, width - 4))
    windows = torch.tensor([0, 5], device=gpu).repeat(3, width, 1)
    want = step(rnnt_loss, [logits, *rest], windows=windows)
    *pinned, windows = (t.cpu().pin_memory() for t in (*rest, windows))
    for _ in range(2):  # the first fills PyTorch's cache of pinned memory, which may wait
        torch.cuda.synchronize()
        torch.cuda._sleep(1_500_000_000)
        with FlopCounterMode(display=False) if as_operator else nullcontext():
            cost = rnnt_loss(logits, *pinned, windows=windows, validate=False)
    for t in (*pinned, windows):
        t.fill_(1)
    assert not torch.cuda.current_stream().query(), "the call waited for the stream"
    assert_same([cost.detach(), *torch.autograd.grad(cost, logits)], want)


def test_a_graph_reads_pinned_lengths_at_each_replay(gpu):
    logits, targets, frames, labels = batch(gpu)
    frames, graph = frames.cpu().pin_memory(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        cost = rnnt_loss(logits, targets, frames, labels)
    frames.fill_(5)
    graph.replay()
    assert_same(cost, rnnt_loss(logits, targets, frames, labels))


def test_memory_is_the_gradient_and_48_bytes_a_cell(gpu):
    logits, *rest = batch(gpu, frames=(200,) * 8, labels=(63,) * 8, vocab=256)
    cells, before = logits.numel() // 256, torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    cost = rnnt_loss(logits, *rest)
    assert torch.cuda.max_memory_allocated() - before <= 48 * cells
    cost.backward()
    assert torch.cuda.max_memory_allocated() - before <= 48 * cells + logits.nbytes


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_the_weight_gradient_has_the_last_cell_at_every_length(gpu, dtype):
    """cuBLASLt drops the end of a long sum at some lengths, unless it is kept from doing so.

    On Hopper, release 13.1 sums only 2,560 terms for M = 96, N = 128 and K = 2,561, with float16 factors, a
    float32 result and 1.5 MiB of workspace. The same defect is reported, independently, in
    https://github.com/facebookexperimental/triton/pull/2767, which also covers release 13.2.
    """
    encoder, predictor, weight, bias, targets, _, labels = joiner(gpu, dtype, (12_000,), (0,), 120, 96)
    encoder, seen = torch.zeros_like(encoder), []
    encoder[:, -1] = 1
    lengths = torch.arange(1, 12_000, 8, device=gpu)
    for i, length in enumerate(lengths.tolist()):
        inputs = encoder[:, -length:], torch.zeros_like(predictor), weight, bias.detach()
        seen.append(step(gornnt.joint_rnnt_loss, [*inputs, targets, lengths[i : i + 1], labels])[1].any())
    assert lengths[~torch.stack(seen)].tolist() == []


def test_more_than_2_to_the_31_valid_logits(gpu):
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("needs 24 GiB free")
    logits = torch.randn(32, 500, 151, 1024, device=gpu, requires_grad=True)
    arguments = [logits, *indices(gpu, (500,) * 32, (150,) * 32, 1024)]
    costs, grad = step(rnnt_loss, arguments, reduction="none")
    want = step(rnnt_loss, in_float64([t[-1:] for t in arguments]), reduction="none")
    assert error(costs[-1:], want[0]) < 1e-6 and error(grad[-1:], want[1]) < 1e-5
    assert torch.equal(step(rnnt_loss, arguments, reduction="none")[1], grad)
