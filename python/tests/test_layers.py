"""JointRNNTLoss uses its layer as it computes, whatever wraps it."""

import copy
import functools
import warnings

import gornnt
import pytest
import torch
from batches import ACTIVATIONS, assert_same, error, joiner, run_python, stored_loss
from gornnt._joints import affine
from torch import nn
from torch.nn.utils import parametrizations, prune

H, V = 8, 9

pytestmark = pytest.mark.filterwarnings("error:the joiner's output layer", "ignore::FutureWarning")


class Adapted(nn.Module):
    """LoRA, or with `before` or `inside` one of its relatives."""

    def __init__(self, base, before=None, inside=None, from_zero=False):
        super().__init__()
        self.base, self.weight, self.bias = base.requires_grad_(False), base.weight, base.bias
        self.adapter = nn.Sequential(
            before or nn.Identity(), nn.Linear(H, 3, False), inside or nn.Identity(), nn.Linear(3, V, False)
        )
        if from_zero:
            nn.init.zeros_(self.adapter[-1].weight)

    def forward(self, x):
        return self.base(x) + self.adapter(x) * 2


def hooked(hook, register="register_forward_hook"):
    def wrap(layer):
        getattr(layer, register)(hook)
        return layer

    return wrap


class Around(nn.Module):
    """A wrapper that calls function(layer, input)."""

    def __init__(self, function, layer):
        super().__init__()
        self.function, self.layer = function, layer

    def forward(self, x):
        return self.function(self.layer, x)


def around(function):
    return functools.partial(Around, function)


def replace_forward(layer):
    layer.forward = lambda x: nn.functional.linear(x, layer.weight) / 2 + layer.bias
    return layer


def weight_quantised(layer):
    qat = pytest.importorskip("torch.ao.nn.qat")
    layer.qconfig = torch.ao.quantization.default_qat_qconfig
    return qat.Linear.from_float(layer)


def straight_through(x):
    return x + (x.mul(64).round().div(64) - x).detach()


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return -grad


def add_frozen_branch(layer, x):
    with torch.no_grad():
        frozen = x @ layer.weight.T
    return layer(x) + frozen


def clip_gradient(t):
    if t.requires_grad:
        t.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
    return t


AFFINE = {
    "lora": Adapted,
    "lora from zero": lambda layer: Adapted(layer, from_zero=True),
    "spectral_norm": nn.utils.spectral_norm,
    "parametrized spectral_norm": parametrizations.spectral_norm,
    "weight_norm": nn.utils.weight_norm,
    "parametrized weight_norm": parametrizations.weight_norm,
    "prune": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    "qat": weight_quantised,
    "temperature": around(lambda layer, x: layer(x) / 1.5),
    "shifted input": around(lambda layer, x: layer(x * 2 - 1)),
    "weight noise": around(lambda layer, x: layer(x) + x @ torch.randn(H, V).to(x) / 10),
    "forward replaced": replace_forward,
    "two layers": lambda layer: nn.Sequential(nn.Linear(H, H), nn.Dropout(0.0), layer),
}
NOT_AFFINE = {
    "adapter": lambda layer: Adapted(layer, inside=nn.ReLU()),
    "adapter from zero": lambda layer: Adapted(layer, inside=nn.GELU(), from_zero=True),
    "layer norm": lambda layer: nn.Sequential(nn.LayerNorm(H), layer),
    "quantised input": around(lambda layer, x: layer(straight_through(x))),
    "input detached": around(lambda layer, x: layer((x + x.detach()) / 2)),
    "soft cap": around(lambda layer, x: 30 * torch.tanh(layer(x) / 30)),
    "squared": around(lambda layer, x: layer(x) + 1e-9 * layer(x) * layer(x)),
    "masked": around(lambda layer, x: layer(x) + torch.tensor([-torch.inf] + 8 * [0]).to(x)),
    "hook on the logits": around(lambda layer, x: clip_gradient(layer(x))),
    "hook on the input": around(lambda layer, x: layer(clip_gradient(x))),
    "reversed gradient": around(lambda layer, x: layer(Reversed.apply(x))),
    "frozen branch": around(add_frozen_branch),
}
# Each with the cause that its warning names.
NEEDS_ALL_LOGITS = {
    "hook": (hooked(lambda layer, inputs, logits: logits / 1.5), "Linear has hooks"),
    "gradient hook": (
        hooked(lambda layer, g: (g[0] / g[0].norm(),), "register_full_backward_pre_hook"),
        "has hooks",
    ),
    "batch norm": (lambda layer: nn.Sequential(nn.BatchNorm1d(H), layer), "changes BatchNorm1d.running_mean"),
    "mixed rows": (around(lambda layer, x: layer(x + x.roll(1, 0))), "its own frame and prediction alone"),
    "spectral norm": (
        lambda layer: nn.Sequential(nn.LayerNorm(H), nn.utils.spectral_norm(layer)),
        "changes Linear.weight_u",
    ),
}


def wrapped(wrap, device="cpu", dtype=torch.float32, **options):
    torch.manual_seed(1)
    module = gornnt.JointRNNTLoss(H, V, **options)
    module.linear = wrap(module.linear)
    return module.to(device, dtype)


def plainly(module, *arguments):
    activation = ACTIVATIONS[module.activation]
    return stored_loss(lambda e, p: module.linear(activation(e + p)), *arguments)


def train(module, loss, arguments, steps=3):
    """Each step's loss and gradients."""
    parameters = [p for p in module.parameters() if p.requires_grad]
    history = []
    for _ in range(steps):
        cost = loss(module, *arguments)
        grads = torch.autograd.grad(cost, [*parameters, *arguments[:2]])
        history += [cost.detach(), *grads]
        with torch.no_grad():
            for parameter, grad in zip(parameters, grads, strict=False):
                parameter -= 0.02 * grad
    return history


def inputs(device="cpu", dtype=torch.float32):
    encoder, predictor, _, _, *rest = joiner(device, dtype)
    return [encoder, predictor, *rest]


@pytest.mark.parametrize("name", AFFINE)
def test_an_affine_layer_is_fused_and_trains_as_it_does_unfused(device, name):
    arguments = inputs(device)
    got = train(wrapped(AFFINE[name], device), nn.Module.__call__, arguments)
    torch.testing.assert_close(
        got, train(wrapped(AFFINE[name], device), plainly, arguments), rtol=1e-4, atol=1e-5
    )
    with torch.inference_mode():
        costs = [
            loss(wrapped(AFFINE[name], device).eval(), *arguments) for loss in (nn.Module.__call__, plainly)
        ]
    torch.testing.assert_close(*costs)


@pytest.mark.parametrize("name", ["lora", "temperature", "shifted input", "parametrized weight_norm"])
def test_a_frozen_layer_costs_no_weight_gradient(name):
    module, arguments = wrapped(AFFINE[name]).requires_grad_(False), inputs()
    assert not any(t.requires_grad for t in affine.weight_and_bias(module.linear, arguments[0])[:2])
    got, want = (train(module, loss, arguments, 1) for loss in (nn.Module.__call__, plainly))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)


def test_a_frozen_layer_passes_the_gradient_to_a_tensor_that_it_does_not_own():
    temperature, arguments = torch.tensor(1.5, requires_grad=True), inputs()
    module = wrapped(around(lambda layer, x: layer(x) / temperature)).requires_grad_(False)
    costs = module(*arguments), plainly(module, *arguments)
    torch.testing.assert_close(*(torch.autograd.grad(c, temperature) for c in costs), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", NOT_AFFINE)
def test_any_other_layer_is_tiled_and_says_so_once(device, name):
    arguments = inputs(device)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        got = train(wrapped(NOT_AFFINE[name], device), nn.Module.__call__, arguments)
    assert len([w for w in caught if "on tiles of cells" in str(w.message)]) == 1
    want = train(wrapped(NOT_AFFINE[name], device), plainly, arguments)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_tiled_loss_has_the_activation(activation):
    module, arguments = wrapped(NOT_AFFINE["layer norm"], activation=activation), inputs()
    with pytest.warns(UserWarning, match="applies native_layer_norm"):
        torch.testing.assert_close(module(*arguments), plainly(module, *arguments))
    module.dropout = 0.5
    assert (module(*arguments) - module.eval()(*arguments)).abs() > 1e-3


@pytest.mark.parametrize("name", NEEDS_ALL_LOGITS)
def test_a_layer_that_tiles_would_change_gets_all_the_cells(device, name):
    (wrap, cause), arguments = NEEDS_ALL_LOGITS[name], inputs(device)
    modules = wrapped(wrap, device), wrapped(wrap, device)
    with pytest.warns(UserWarning, match=f"{cause}.*computes all the logits"):
        got = train(modules[0], nn.Module.__call__, arguments)
    torch.testing.assert_close(got, train(modules[1], plainly, arguments), rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(*(module.state_dict() for module in modules))


@pytest.mark.filterwarnings("ignore:.*cannot be fused")
def test_stored_logits_take_ranges_a_report_and_any_padding():
    arguments, ranges = (
        inputs(),
        (torch.arange(7) // 2).clamp(max=2).expand(3, 7)[..., None] + torch.arange(3),
    )
    with torch.no_grad():
        arguments[0][1, 4:] = arguments[1][0, 3:] = torch.nan
    modules = [
        wrapped(wrap, return_report=True, zero_infinity=True)
        for wrap in (hooked(lambda *_: None), lambda layer: layer)
    ]
    got, want = (module(*arguments, ranges=ranges) for module in modules)
    torch.testing.assert_close((got[0], got[1].cells), (want[0], want[1].cells))
    torch.testing.assert_close(
        *(torch.autograd.grad(r[0], m.linear.weight) for r, m in zip((got, want), modules, strict=True))
    )


@pytest.mark.parametrize("how", ["hook", "attribute", "list"])
def test_code_that_keeps_the_logits_gets_only_the_real_ones(how):
    kept = []

    def keep(layer, x):
        logits = layer(x)
        layer.kept.append(logits.detach()) if how == "attribute" else kept.append(logits.detach())
        return logits

    module = wrapped(hooked(lambda layer, x, logits: kept.append(logits)) if how == "hook" else around(keep))
    if how == "attribute":
        module.linear.layer.kept = kept
    with pytest.warns(UserWarning, match="computes all the logits"):
        module(*inputs())
    assert [t.shape for t in kept] == [(3 * 7 * 5, V)]


DROPOUTS = {
    "module": lambda p: lambda layer: Adapted(layer, nn.Dropout(p)),
    "function": lambda p: (
        lambda layer: Adapted(layer, Around(lambda _, x: nn.functional.dropout(x, p), None))
    ),
}


@pytest.mark.parametrize("kind", DROPOUTS)
@pytest.mark.parametrize("dropout", [0.0, 0.25])
def test_lora_with_dropout_is_fused(device, kind, dropout):
    """The masks are not PyTorch's, so this compares means and spreads over many copies of one utterance."""
    module, copies = wrapped(DROPOUTS[kind](0.4), device, dropout=dropout, reduction="none"), 1000
    module.linear.adapter[-1].weight.data *= 4
    arguments = [t[:1].expand(copies, *t.shape[1:]).clone() for t in inputs(device)]

    def unfused(*arguments):
        def joint(e, p):
            return module.linear(nn.functional.dropout((e + p).tanh(), dropout))

        return stored_loss(joint, *arguments, reduction="none")

    def draws(loss):
        costs = loss(*arguments)
        return torch.cat(
            [costs.detach()[:, None], torch.autograd.grad(costs.sum(), arguments[0])[0][:, 0]], 1
        )

    got, want = draws(module), draws(unfused)
    assert ((got.mean(0) - want.mean(0)).abs() < 4 * want.std(0) * (2 / copies) ** 0.5).all()
    assert (got.std(0) / want.std(0)).log().abs().max() < 0.2


def test_two_adapters_with_dropout_are_tiled_only_in_training():
    lora, arguments = DROPOUTS["module"](0.5), inputs()
    module = wrapped(lambda layer: lora(lora(layer)))
    torch.testing.assert_close(module.eval()(*arguments), plainly(module, *arguments))
    with pytest.warns(UserWarning, match="as dropout does, so it cannot be fused.*on tiles"):
        module.train()(*arguments)


def test_a_layer_under_reentrant_checkpointing_gets_its_gradients():
    def checkpointed(layer):
        forward = layer.forward
        layer.forward = lambda x: torch.utils.checkpoint.checkpoint(forward, x, use_reentrant=True)
        return layer

    module, stock, arguments = wrapped(checkpointed), wrapped(lambda layer: layer), inputs()
    with pytest.warns(UserWarning, match="changes its input's gradient"):
        module(*arguments).backward()
    stock(*arguments).backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (module, stock)))


def test_an_observer_keeps_nothing_of_the_probe():
    observer = pytest.importorskip("torch.ao.quantization").MinMaxObserver()
    with pytest.warns(UserWarning, match="cannot be fused"):
        wrapped(lambda layer: nn.Sequential(observer, layer))(*inputs())
    assert -1 <= observer.min_val < 0 < observer.max_val <= 1


def test_a_global_hook_is_applied():
    module, arguments = wrapped(lambda layer: layer), inputs()
    with nn.modules.module.register_module_forward_hook(lambda m, _, y: y * 2 if m is module.linear else y):
        with pytest.warns(UserWarning, match="a global module hook"):
            torch.testing.assert_close(module(*arguments), plainly(module, *arguments))


@pytest.mark.parametrize("autocast", [False, True])
def test_float16_without_a_loss_scale_keeps_small_gradients(device, autocast):
    """Most tokens of a large vocabulary are improbable, so their rows of the gradient are tiny."""
    dtype = torch.float32 if autocast else torch.float16
    plain = gornnt.JointRNNTLoss(H, 400).to(device, dtype)
    plain.linear.bias.data[9:-1] -= 10
    probed, arguments = copy.deepcopy(plain), inputs(device, dtype)
    probed.linear = nn.Sequential(probed.linear)
    with torch.autocast(device, torch.float16, enabled=autocast):
        got, want = (train(module, nn.Module.__call__, arguments, 1)[1] for module in (probed, plain))
    assert want.ne(0).any(1).all() and want[9:-1].abs().max() < 2**-24 * 2**10
    torch.testing.assert_close(got, want, rtol=0, atol=2**-24)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bits_lose_nothing_to_a_large_bias(device, dtype, autocast):
    stored = torch.float32 if autocast else dtype
    plain, arguments = wrapped(lambda layer: layer, device, stored), inputs(device, stored)
    plain.linear.bias.data += 20
    probed = copy.deepcopy(plain)
    probed.linear = nn.Sequential(probed.linear)
    with torch.autocast(device, dtype, enabled=autocast):
        got, want = (train(module, nn.Module.__call__, arguments, 1) for module in (probed, plain))
    assert max(error(g, w.double()) for g, w in zip(got, want, strict=True)) < torch.finfo(dtype).eps


def test_a_weight_that_overflows_the_probe_is_tiled():
    module = wrapped(nn.Sequential, dtype=torch.float16)
    module.linear[0].weight.data[0, 1], arguments = 100, inputs(dtype=torch.float16)
    with pytest.warns(UserWarning, match="no finite weight"):
        torch.testing.assert_close(module(*arguments), plainly(module, *arguments), rtol=1e-3, atol=0)


def test_a_compiled_module_or_layer_applies_the_wrapper():
    module, arguments = wrapped(Adapted), inputs()
    want = module(*arguments)
    assert_same(torch.compile(module, backend="eager")(*arguments), want)
    module.linear = torch.compile(module.linear, backend="aot_eager")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch 2.4's compiled layer is tiled
        torch.testing.assert_close(module(*arguments), want)


@pytest.mark.skipif(torch.__version__ < "2.6", reason="this PyTorch has no public fully_shard")
def test_two_processes(tmp_path):
    code = f"""
import ranks, torch
torch.multiprocessing.start_processes(ranks.main, ({str(tmp_path)!r},), 2, start_method="fork")
"""
    assert run_python(code, GLOO_SOCKET_IFNAME="lo").count("agreed") == 2
