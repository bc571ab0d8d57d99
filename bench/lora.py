"""Times PEFT's LoRA on the output layer, with and without dropout: in the loss alone, and in a whole step."""

import argparse
import statistics
import sys
from collections.abc import Callable
from pathlib import Path

import peft  # type: ignore[import-not-found]
import torch
import transformers  # type: ignore[import-not-found]
from measure import Meter
from parakeet import Training, full_size, timed
from workloads import trained_workloads

sys.path.insert(0, str(Path(__file__).parents[1] / "python"))
import gornnt

DROPOUT = 0.05


def add_lora(model: torch.nn.Module, layers: list[str], dropout: float) -> None:
    peft.inject_adapter_in_model(peft.LoraConfig(r=8, target_modules=layers, lora_dropout=dropout), model)


def loss_alone(path: Path, device: torch.device, size: int | None) -> None:
    """On the benchmarks' parakeet workload, with TDT in bfloat16."""
    workload = next(w for w in trained_workloads([path], [torch.bfloat16]) if w.durations).cut(size)
    batch = workload.batch(device)
    encoder_out, predictor_out, weight, bias = batch.inputs

    def step(dropout: float | None) -> Callable[[], object]:
        module = gornnt.JointRNNTLoss(
            workload.hidden,
            workload.vocab,
            activation="relu",
            blank=workload.blank,
            durations=workload.durations,
        )
        module.linear.load_state_dict({"weight": weight, "bias": bias})
        if dropout is not None:
            add_lora(module, ["linear"], dropout)
        module.to(device, torch.bfloat16)
        wanted = [encoder_out, predictor_out, *(p for p in module.parameters() if p.requires_grad)]
        return lambda: torch.autograd.grad(module(encoder_out, predictor_out, *batch.indices), wanted)

    print("\n| the loss's step | ms |\n|---|---|")
    for name, dropout in ("a plain layer", None), ("LoRA", 0.0), (f"LoRA with dropout {DROPOUT}", DROPOUT):
        print(f"| {name} | {Meter(device).milliseconds(step(dropout)):.2f} |", flush=True)


def whole_step(config: object, device: torch.device, size: int, seconds: float) -> None:
    """One model serves all the rows, which are timed in alternation."""
    training = Training(config, seconds, device)
    add_lora(training.model, ["q_proj", "v_proj", "head"], DROPOUT)
    trained = [p for p in training.model.parameters() if p.requires_grad]
    training.optimizer = torch.optim.AdamW(trained, lr=0.0, fused=True)
    gornnt.patch(training.model)
    dropouts = [m for name, m in training.model.named_modules() if name.endswith("lora_dropout.default")]
    settings = {"no dropout": (0.0, 0.0), "dropout on the output layer": (0.0, DROPOUT)}
    settings["dropout on every adapter"] = DROPOUT, DROPOUT
    times: dict[str, list[float]] = {name: [] for name in settings}
    for _ in range(3):
        for name, (elsewhere, on_head) in settings.items():
            for module in dropouts:
                module.p = elsewhere
            training.model.joint.head.lora_dropout["default"].p = on_head
            result = timed(training, size, 5)
            assert result is not None, "the batch does not fit"
            times[name].append(1000 * result.seconds)
    print("\n| a whole LoRA step | ms |\n|---|---|")
    for name, milliseconds in times.items():
        print(f"| {name} | {statistics.median(milliseconds):.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trained", type=Path, help="a file of capture.py, for the loss alone")
    parser.add_argument("--config", type=Path, help="the config.json of another ParakeetForTDT")
    parser.add_argument("--seconds", type=float, default=16.0, help="of the longest utterance")
    parser.add_argument("--batch", type=int, default=32)
    arguments = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    name = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    print(
        name,
        *(f"{package.__name__} {package.__version__}" for package in (torch, transformers, peft)),
        sep=", ",
    )
    if arguments.trained:
        loss_alone(arguments.trained, device, arguments.batch)
    config = (
        transformers.ParakeetTDTConfig.from_json_file(arguments.config) if arguments.config else full_size()
    )
    whole_step(config, device, arguments.batch, arguments.seconds)


if __name__ == "__main__":
    main()
