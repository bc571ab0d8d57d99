"""Two processes train under DeepSpeed on different batches, with a vocabulary as large as Parakeet's."""

import datetime
import os
import warnings

import gornnt
import tiny_transformers as tiny
import torch
import torch.distributed as dist
from compare import assert_same_gradients, with_lora
from tools import module

os.environ["DS_ACCELERATOR"] = "cpu"
deepspeed = module("deepspeed")

STEPS, RATE = 3, 0.01  # from its second step, ZeRO-3 fetches parameters in the order that it has recorded


def parakeet(**options):
    return tiny.model(vocab_size=8193, **options)


# Each with the words of its warning, if it has one.
CASES = {
    "plain": (parakeet, None),
    "LoRA with dropout": (lambda: with_lora(parakeet(), "head", lora_dropout=1e-9).requires_grad_(), None),
    "unknown activation": (lambda: parakeet(hidden_act="mish"), {2: "on tiles", 3: "sharded by DeepSpeed"}),
}


def loss(model, rank):
    """The second rank has fewer utterances, and so fewer tiles."""
    return model(**{name: tensor[2 * rank :] for name, tensor in tiny.batch(rank).items()}).loss


def built(build):
    torch.manual_seed(0)
    return build()


def stock_changes(build):
    model = built(build)
    before = {name: p.detach().clone() for name, p in model.named_parameters()}
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    for _ in range(STEPS):
        optimizer.zero_grad()
        ((loss(model, 0) + loss(model, 1)) / 2).backward()
        optimizer.step()
    return before, {name: p.detach() - before[name] for name, p in model.named_parameters()}


def trained(build, stage, rank):
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {
            "stage": stage,
            "stage3_param_persistence_threshold": 0,
            **dict.fromkeys(["reduce_bucket_size", "allgather_bucket_size"], 200_000),
        },
    }
    model = gornnt.patch(built(build), memory_budget=1 << 20)
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    for _ in range(STEPS):
        engine.backward(loss(engine, rank))
        engine.step()
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return {name: p.detach().clone() for name, p in model.named_parameters()}


def main(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    timeout = datetime.timedelta(minutes=2)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, rank=rank, world_size=2)
    deepspeed.comm.torch.build_shm_op = lambda: None  # an optional extension that takes a minute to compile
    deepspeed.init_distributed("gloo")
    for name, (build, warning) in CASES.items():
        before, want = stock_changes(build)
        for stage in 2, 3:
            print(name, stage, flush=True)  # to tell which case failed
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                after = trained(build, stage, rank)
            assert_same_gradients({name: after[name] - before[name] for name in before}, want, tolerance=1e-3)
            said = [str(w.message) for w in caught if "cannot be fused" in str(w.message)]
            assert [warning[stage] in message for message in said] == [True] if warning else said == [], said
    dist.destroy_process_group()


def test_stages_2_and_3(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    parakeet()  # a fork then spares each process the imports
    torch.multiprocessing.start_processes(main, (tmp_path,), nprocs=2, start_method="fork")
