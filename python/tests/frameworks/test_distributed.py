"""Two processes train on a batch each, and compare with the stock model that sees both batches."""

import datetime
import functools
import sys
import types
import warnings

import gornnt
import tiny_espnet
import tiny_nemo
import tiny_torchaudio
import tiny_transformers
import torch
import torch.distributed as dist
from compare import assert_same_gradients, step, with_lora
from gornnt.speechbrain import TransducerJointLoss
from test_speechbrain import Recipe, speechbrain
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel


class Step(torch.nn.Module):
    """Makes the step a forward, as Lightning does."""

    def __init__(self, model, loss):
        super().__init__()
        self.model, self.loss = model, loss

    def forward(self, seed):
        return self.loss(self.model, seed)


def with_shorter_second_batch(model, seed):
    """So that the ranks have different numbers of tiles."""
    return model(**{name: tensor[seed:] for name, tensor in tiny_transformers.batch(seed).items()}).loss


def espnet(kind):
    model = tiny_espnet.model(kind)
    model.criterion_transducer = tiny_espnet.RNNTLoss()
    return model


def hooked():
    model = tiny_transformers.model()
    model.joint.register_forward_hook(lambda module, inputs, logits: 2 * logits)
    return model


parakeet, nemo = tiny_transformers.model, tiny_nemo.model
# A builder, a loss, and the parts that FSDP shards on their own.
CASES = {
    "TDT": (parakeet, with_shorter_second_batch, ["joint", ""]),
    "RNN-T": (lambda: parakeet("ParakeetForRNNT"), tiny_transformers.loss, ["joint"]),
    "LoRA": (lambda: with_lora(parakeet(), "head"), with_shorter_second_batch, ["joint.head", "joint", ""]),
    "tiled": (lambda: parakeet(hidden_act="mish"), with_shorter_second_batch, ["joint"]),
    "tiled layer": (lambda: parakeet(hidden_act="mish"), with_shorter_second_batch, ["joint.head"]),
    "hooked": (hooked, with_shorter_second_batch, ["joint"]),
    "NeMo": (lambda: nemo(fuse=True), tiny_nemo.loss, ["joint"]),
    "NeMo HAT": (lambda: nemo("hat"), tiny_nemo.loss, ["joint"]),
    "ESPnet ASR": (lambda: espnet("asr"), tiny_espnet.loss, ["joint_network"]),
    "ESPnet transducer": (lambda: espnet("transducer"), tiny_espnet.loss, ["joint_network", ""]),
}


def shard(module, parts, mesh):
    for part in parts:
        fully_shard(module.model.get_submodule(part), mesh=mesh, reshard_after_forward=True)
    return fully_shard(module, mesh=mesh)


def built(build, loss):
    torch.manual_seed(0)
    return Step(build(), loss)


def train(module, model, loss):
    """The gradients of two steps of SGD."""
    optimizer, history = torch.optim.SGD(module.parameters(), lr=0.01), {}
    for i in range(2):
        for name, grad in step(module, lambda _, seed: loss(model))[1].items():
            history[i, name] = grad.full_tensor() if hasattr(grad, "full_tensor") else grad.clone()
        optimizer.step()
    return history


def compare(name, stock, build, parts, rank, mesh):
    want = train(stock, stock, lambda model: (model(0) + model(1)) / 2)
    # ESPnet's encoder has parameters that it does not use.
    ddp = functools.partial(DistributedDataParallel, find_unused_parameters=name == "ESPnet transducer")
    for how, distribute in ("DDP", ddp), ("FSDP2", lambda m: shard(m, parts, mesh)):
        module = build()
        print(name, how, flush=True)  # to tell which case failed
        assert_same_gradients(train(module, distribute(module), lambda model: model(rank)), want)
    return want


def as_a_brain_wraps_it(model):
    """A Brain gives each module its own DistributedDataParallel, so the output layer is in two."""
    recipe = model.model
    cost = TransducerJointLoss(recipe.joint, recipe.linear, 0)
    modules = dict(enc=recipe.enc, dec=recipe.dec, transducer_lin=recipe.linear, joint_cost=cost)
    options = dict(distributed_launch=True, distributed_backend="gloo", find_unused_parameters=False)
    speechbrain.Brain._wrap_distributed(types.SimpleNamespace(modules=modules, **options))
    return lambda seed: modules["joint_cost"](*Recipe.inputs(types.SimpleNamespace(**modules), seed))


def distil(rank, mesh):
    """joint_batch is given the wrapper, and the loss is computed outside the wrapper's forward."""

    def divergence(student, seed):
        inputs = tiny_transformers.batch(seed)
        return gornnt.joint_kl_loss(*(gornnt.joint_batch(m, **inputs) for m in (student, teacher)))

    def student():
        torch.manual_seed(0)
        return parakeet()

    torch.manual_seed(1)
    teacher, stock = parakeet().eval(), student()
    want = train(stock, stock, lambda model: (divergence(model, 0) + divergence(model, 1)) / 2)
    for distribute in DistributedDataParallel, functools.partial(fully_shard, mesh=mesh):
        module = student()
        assert_same_gradients(train(module, distribute(module), lambda model: divergence(model, rank)), want)


def main(rank, folder):
    warnings.simplefilter("ignore")
    timeout = datetime.timedelta(minutes=5)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))

    def patched(build, loss):
        return gornnt.patch(built(build, loss), memory_budget=10_000)

    for name, (build, loss, parts) in CASES.items():
        compare(name, built(build, loss), functools.partial(patched, build, loss), parts, rank, mesh)
    distil(rank, mesh)
    sys.setswitchinterval(1e-5)  # for SpeechBrain's simulated kernels
    fused = functools.partial(built, Recipe, Recipe.fused)
    want = compare("SpeechBrain", built(Recipe, Recipe.unfused), fused, ["linear"], rank, mesh)
    module = fused()
    assert_same_gradients(train(module, as_a_brain_wraps_it(module), lambda model: model(rank)), want)
    stock, fused = (
        functools.partial(built, tiny_torchaudio.model, loss)
        for loss in (tiny_torchaudio.stock_loss, tiny_torchaudio.fused_loss)
    )
    compare("torchaudio", stock(), fused, ["model.joiner.linear"], rank, mesh)

    # FSDP gives the model a class of its own, before the patch or after it.
    def sharded(model):
        return fully_shard(model, mesh=mesh)

    for first, second in (gornnt.patch, sharded), (sharded, gornnt.patch):
        model = second(first(parakeet()))
        assert model(**tiny_transformers.batch()).logits is None
        assert gornnt.unpatch(model)(**tiny_transformers.batch()).logits is not None
    dist.destroy_process_group()


def test_two_processes_under_ddp_and_fsdp2(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    # A fork spares each process the frameworks' imports.
    torch.multiprocessing.start_processes(main, (tmp_path,), nprocs=2, start_method="fork")
