"""JointRNNTLoss uses its layer as it computes, whatever wraps it."""

import copy
import warnings

import gornnt
import pytest
import torch
from batches import ACTIVATIONS, assert_same, error, joiner, run_python, stored_loss
from gornnt._layer import affine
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


def replace_forward(layer):
    layer.forward = lambda x: nn.functional.linear(x, layer.weight) / 2 + layer.bias
    return layer


def weight_quantised(layer):
    qat = pytest.importorskip("torch.ao.nn.qat")
    layer.qconfig = torch.ao.quantization.default_qat_qconfig
    return qat.Linear.from_float(layer)


def straight_through(layer, inputs):
    return inputs[0] + (inputs[0].mul(64).round().div(64) - inputs[0]).detach()


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return -grad


def add_frozen_branch(layer, inputs, logits):
    with torch.no_grad():
        frozen = inputs[0] @ layer.weight.T
    return logits + frozen


def clip_gradient(t):
    if t.requires_grad:
        t.register_hook(lambda grad: grad.clamp(-0.01, 0.01))


AFFINE = {
    "lora": Adapted,
    "lora from zero": lambda layer: Adapted(layer, from_zero=True),
    "spectral_norm": nn.utils.spectral_norm,
    "parametrized spectral_norm": parametrizations.spectral_norm,
    "weight_norm": nn.utils.weight_norm,
    "parametrized weight_norm": parametrizations.weight_norm,
    "prune": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    "qat": weight_quantised,
    "temperature": hooked(lambda layer, inputs, logits: logits / 1.5),
    "pre-hook": hooked(lambda layer, inputs: inputs[0] * 2 - 1, "register_forward_pre_hook"),
    "weight noise": hooked(lambda layer, x, logits: logits + x[0] @ torch.randn(H, V).to(logits) / 10),
    "forward replaced": replace_forward,
    "two layers": lambda layer: nn.Sequential(nn.Linear(H, H), nn.Dropout(0.0), layer),
}
NOT_AFFINE = {
    "adapter": lambda layer: Adapted(layer, inside=nn.ReLU()),
    "adapter from zero": lambda layer: Adapted(layer, inside=nn.GELU(), from_zero=True),
    "layer norm": lambda layer: nn.Sequential(nn.LayerNorm(H), layer),
    "quantised input": hooked(straight_through, "register_forward_pre_hook"),
    "input detached": hooked(lambda layer, x: (x[0] + x[0].detach()) / 2, "register_forward_pre_hook"),
    "soft cap": hooked(lambda layer, inputs, logits: 30 * torch.tanh(logits / 30)),
    "squared": hooked(lambda layer, inputs, logits: logits + 1e-9 * logits * logits),
    "masked": hooked(lambda layer, inputs, logits: logits + torch.tensor([-torch.inf] + 8 * [0]).to(logits)),
    "gradient hook": hooked(lambda layer, g: (g[0].clamp(-0.01, 0.01),), "register_full_backward_pre_hook"),
    "hook on the logits": hooked(lambda layer, inputs, logits: clip_gradient(logits)),
    "hook on the input": hooked(lambda layer, inputs: clip_gradient(inputs[0]), "register_forward_pre_hook"),
    "reversed gradient": hooked(lambda layer, x: Reversed.apply(x[0]), "register_forward_pre_hook"),
    "frozen branch": hooked(add_frozen_branch),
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


@pytest.mark.parametrize("name", ["lora", "temperature", "pre-hook", "parametrized weight_norm"])
def test_a_frozen_layer_costs_no_weight_gradient(name):
    module, arguments = wrapped(AFFINE[name]).requires_grad_(False), inputs()
    assert not any(t.requires_grad for t in affine.weight_and_bias(module.linear, arguments[0]))
    got, want = (train(module, loss, arguments, 1) for loss in (nn.Module.__call__, plainly))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)


def test_a_frozen_layer_passes_the_gradient_to_a_tensor_that_it_does_not_own():
    temperature, arguments = torch.tensor(1.5, requires_grad=True), inputs()
    module = wrapped(hooked(lambda layer, inputs, logits: logits / temperature)).requires_grad_(False)
    costs = module(*arguments), plainly(module, *arguments)
    torch.testing.assert_close(*(torch.autograd.grad(c, temperature) for c in costs), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", NOT_AFFINE)
def test_any_other_layer_is_tiled_and_says_so_once(device, name):
    arguments = inputs(device)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        got = train(wrapped(NOT_AFFINE[name], device), nn.Module.__call__, arguments)
    assert len([w for w in caught if "cannot be fused" in str(w.message)]) == 1
    want = train(wrapped(NOT_AFFINE[name], device), plainly, arguments)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_tiled_loss_has_the_activation(activation):
    module, arguments = wrapped(NOT_AFFINE["layer norm"], activation=activation), inputs()
    with pytest.warns(UserWarning, match="applies native_layer_norm"):
        torch.testing.assert_close(module(*arguments), plainly(module, *arguments))
    module.dropout = 0.5
    assert (module(*arguments) - module.eval()(*arguments)).abs() > 1e-3


def test_lora_with_dropout_is_tiled_only_in_training():
    module, arguments = wrapped(lambda layer: Adapted(layer, nn.Dropout(0.5), from_zero=True)), inputs()
    torch.testing.assert_close(module.eval()(*arguments), plainly(module, *arguments))
    with pytest.warns(UserWarning, match="as dropout does, so it cannot be fused"):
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


def test_a_layer_that_mixes_rows_is_not_fused():
    module = wrapped(hooked(lambda layer, inputs, logits: logits + logits[-1]))
    module.linear.register_forward_hook(lambda layer, inputs, logits: torch.cat([logits[1:], logits[:1]]))
    with pytest.warns(UserWarning, match="no finite weight and bias"):
        module(*inputs())


def test_an_observer_keeps_nothing_of_the_probe():
    observer = pytest.importorskip("torch.ao.quantization").MinMaxObserver()
    with pytest.warns(UserWarning, match="cannot be fused"):
        wrapped(lambda layer: nn.Sequential(observer, layer))(*inputs())
    assert -1 <= observer.min_val < 0 < observer.max_val <= 1


def test_a_global_hook_is_applied():
    module, arguments = wrapped(lambda layer: layer), inputs()
    with nn.modules.module.register_module_forward_hook(lambda m, _, y: y * 2 if m is module.linear else y):
        torch.testing.assert_close(module(*arguments), plainly(module, *arguments))


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bits_lose_nothing_to_a_large_bias(device, dtype, autocast):
    stored = torch.float32 if autocast else dtype
    plain, arguments = wrapped(lambda layer: layer, device, stored), inputs(device, stored)
    plain.linear.bias.data += 20
    probed = copy.deepcopy(plain)
    probed.linear.register_forward_hook(lambda *_: None)
    with torch.autocast(device, dtype, enabled=autocast):
        got, want = (train(module, nn.Module.__call__, arguments, 1) for module in (probed, plain))
    assert max(error(g, w.double()) for g, w in zip(got, want, strict=True)) < torch.finfo(dtype).eps


def test_a_weight_that_overflows_the_probe_is_tiled():
    module = wrapped(hooked(lambda *_: None), dtype=torch.float16)
    module.linear.weight.data[0, 1], arguments = 100, inputs(dtype=torch.float16)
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
