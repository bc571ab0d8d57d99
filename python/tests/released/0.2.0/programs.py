"""Programs as a user of release 0.2.0 wrote them. Never change them to pass a test.

Run under that release, this file wrote the others in its folder: with PyTorch 2.4.1, so that every later
one reads them, and then with PyTorch 2.11 and the argument "export", since 2.4 has another format for those.
"""

import functools
import inspect
import io
import sys
import zipfile
from pathlib import Path

import gornnt
import gornnt.speechbrain
import gpuext
import torch
from gornnt import k2

B, T, U, V, H = 2, 4, 2, 6, 3


def indices():
    return torch.tensor([[1, 2], [2, 1]]), torch.tensor([4, 3]), torch.tensor([2, 1])


def windows_and_ranges():
    starts = torch.tensor([[0, 0, 1, 1], [0, 0, 0, 0]])
    return torch.tensor([[[0, 2], [1, 3]], [[1, 2], [0, 3]]]), starts[..., None] + torch.arange(2)


def joiner_inputs():
    return torch.randn(B, T, H), torch.randn(B, U + 1, H)


class Logits(torch.nn.Module):
    def example(self):
        return torch.randn(B, T, U + 1, V), torch.randn(B, T, 2, V), *indices(), *windows_and_ranges()

    def forward(self, logits, pruned, targets, frames, labels, windows, ranges):
        batch = targets, frames, labels
        common = dict(ranges=ranges, blank=0, delay_penalty=0.1)
        best_frames, scores = gornnt.align(pruned, *batch, **common)
        blank, label = gornnt.posteriors(pruned, *batch, windows=windows, **common)
        return (
            gornnt.rnnt_loss(logits, *batch, 0, 0.3, "sum", False, fastemit_lambda=0.2, windows=windows),
            gornnt.rnnt_loss(pruned, *batch, hat=True, rnnt_type="modified", validate=False, **common),
            # So small an omega takes the operator with a seed, and leaves nothing to chance.
            gornnt.tdt_loss(pruned, *batch, durations=[0, 1, 2], sigma=0.05, omega=1e-12, **common),
            gornnt.multiblank_loss(
                pruned, *batch, big_blank_durations=[2], zero_infinity=True, ranges=ranges
            ),
            best_frames,
            scores,
            blank,
            label,
        )


class Joiner(torch.nn.Module):
    def example(self):
        return *joiner_inputs(), torch.randn(V, H), torch.randn(V), *indices(), windows_and_ranges()[1]

    def forward(self, encoder_out, predictor_out, weight, bias, targets, frames, labels, ranges):
        batch = encoder_out, predictor_out, weight, bias, targets, frames, labels
        common = dict(ranges=ranges, blank=0, activation="leaky_relu", negative_slope=0.3)
        loss, (cells, computed, error_bound) = gornnt.joint_rnnt_loss(
            *batch, skip_threshold=0.0, reduction="none", return_report=True, **common
        )
        best_frames, scores = gornnt.joint_align(*batch, **common)
        blank, label = gornnt.joint_posteriors(*batch, **common)
        other = gornnt.joint_rnnt_loss(*batch, dropout=1e-12, memory_budget=1 << 24, **common)
        return loss, cells, computed, error_bound, best_frames, scores, blank, label, other


class Scores(torch.nn.Module):
    def example(self):
        return torch.randn(B, T, U + 1), torch.randn(B, T, U), *indices()[1:], windows_and_ranges()[0]

    def forward(self, blank, label, frames, labels, windows):
        options = dict(reduction="mean_volume", delay_penalty=0.1, windows=windows)
        return (gornnt.lattice_loss(blank, label, frames, labels, **options),)


class Recipe(torch.nn.Module):
    def example(self):
        boundary = torch.tensor([[0, 0, 2, 4], [0, 0, 1, 3]])
        scores = torch.randn(B, U, T + 1), torch.randn(B, U + 1, T)
        return torch.randn(B, U + 1, V), torch.randn(B, T, V), *scores, indices()[0], boundary

    def forward(self, lm, am, px, py, symbols, boundary):
        simple, (px_grad, py_grad) = k2.rnnt_loss_smoothed(
            lm, am, symbols, 0, 0.25, 0.1, boundary, "regular", 0.1, "sum", True
        )
        ranges = k2.get_rnnt_prune_ranges(px_grad, py_grad, boundary, 2)
        am_pruned, lm_pruned = k2.do_rnnt_pruning(am, lm, ranges)
        pruned, occupancies = k2.rnnt_loss_pruned(
            torch.tanh(am_pruned + lm_pruned), symbols, ranges, 0, boundary, return_grad=True
        )
        whole = k2.rnnt_loss(am[:, :, None] * lm[:, None], symbols, 0, boundary, "modified")
        totals = k2.mutual_information_recursion(px, py, boundary)
        return simple, px_grad, py_grad, ranges, pruned, *occupancies, whole, totals


class Scripted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.loss = gornnt.RNNTLoss(0, 0.3, "sum", hat=True, fastemit_lambda=0.2)

    example = Logits.example

    def forward(self, logits, pruned, targets, frames, labels, windows, ranges):
        return (
            self.loss(logits, targets, frames, labels),
            self.loss(pruned, targets, frames, labels, windows, ranges),
            gornnt.rnnt_loss(pruned, targets, frames, labels, delay_penalty=0.1, ranges=ranges),
        )


PROGRAMS = {program.__name__.lower(): program for program in (Logits, Joiner, Scores, Recipe, Scripted)}


def with_gradients(arguments):
    return tuple(t.detach().requires_grad_(t.is_floating_point()) for t in arguments)


def run(program, arguments):
    """The outputs, and then each floating-point argument's gradient of a weighted sum of them."""
    arguments = with_gradients(arguments)
    outputs = program(*arguments)
    total = sum((i + 1) * t.sum() for i, t in enumerate(outputs) if t.requires_grad)
    gradients = torch.autograd.grad(total, [t for t in arguments if t.requires_grad])
    return [t.detach().clone() for t in (*outputs, *gradients)]


def modules():
    """Each module, with its arguments."""
    pruned = torch.randn(B, T, 2, V), *indices(), *windows_and_ranges()
    joint = gornnt.JointRNNTLoss(H, V, activation="leaky_relu", negative_slope=0.3, dropout=0.25, blank=0)
    wrapped = gornnt.JointRNNTLoss(H, V, activation="gelu", durations=[0, 1], blank=0, skip_threshold=0.0)
    wrapped.linear = torch.nn.Sequential(torch.nn.Tanh(), wrapped.linear)
    speechbrain = gornnt.speechbrain.TransducerJointLoss(
        torch.nn.Bilinear(H, H, H), torch.nn.Linear(H, V), 0, "sum", delay_penalty=0.1
    )
    fractions = torch.tensor([1, 0.75]), torch.tensor([1, 0.5])
    return {
        "RNNTLoss": (gornnt.RNNTLoss(0, 0.3, "sum", hat=True, inplace=False), pruned),
        "TDTLoss": (gornnt.TDTLoss([0, 1, 2], blank=0, sigma=0.05), pruned),
        "MultiblankLoss": (gornnt.MultiblankLoss([2], reduction="mean_volume"), pruned),
        "JointRNNTLoss": (joint.eval(), (*joiner_inputs(), *pruned[1:])),
        "JointRNNTLoss, wrapped": (wrapped, (*joiner_inputs(), *indices())),
        "TransducerJointLoss": (speechbrain, (*joiner_inputs(), indices()[0], *fractions)),
    }


def public(module, prefix=""):
    for name in module.__all__:
        if callable(value := getattr(module, name)):
            yield prefix + name, value


def signature(name, function, options=()):
    """One line, without annotations. `options` spells out what the function's ** takes."""
    parameters = dict(inspect.signature(function).parameters)
    for p in options:
        if p.default is not p.empty:
            parameters.setdefault(p.name, p.replace(kind=p.KEYWORD_ONLY))
    bare = [p.replace(annotation=p.empty) for p in sorted(parameters.values(), key=lambda p: p.kind)]
    return f"{name}{inspect.Signature(bare)}\n"


def signatures(names):
    def keywords(function, *but):
        return [p for p in inspect.signature(function).parameters.values() if p.name not in but]

    tiled = inspect.signature(gornnt.tiled_rnnt_loss).parameters
    options = {
        "RNNTLoss": keywords(gornnt.rnnt_loss, "windows", "ranges"),
        "TDTLoss": keywords(gornnt.tdt_loss, "windows", "ranges"),
        "MultiblankLoss": keywords(gornnt.multiblank_loss, "windows", "ranges"),
        "JointRNNTLoss": keywords(gornnt.joint_rnnt_loss, "windows", "ranges"),
        "speechbrain.transducer_loss": keywords(gornnt.rnnt_loss, "blank"),
        "speechbrain.TransducerJointLoss": [
            p for p in keywords(gornnt.joint_rnnt_loss, "blank") if p.name in tiled
        ],
        "load_inline": keywords(gpuext.load)[-6:],
    }
    for name, value in names:
        if name != "BuildExtension":
            yield signature(name, value, options.get(name, ()))
        if hasattr(value, "forward"):
            yield signature(f"{name}.forward", value.forward)


def save_script(script, path):
    """Leaves out the debugging records, which hold the writer's paths."""
    with zipfile.ZipFile(io.BytesIO(script.save_to_buffer())) as whole, zipfile.ZipFile(path, "w") as kept:
        for entry in whole.infolist():
            if not entry.filename.endswith(".debug_pkl"):
                kept.writestr(entry, whole.read(entry))


def write(folder):
    names = [*public(gornnt), *public(k2, "k2."), *public(gornnt.speechbrain, "speechbrain.")]
    (folder / "signatures.txt").write_text("".join(signatures(names)))
    (folder / "gpuext_signatures.txt").write_text("".join(signatures(public(gpuext))))
    schemas = sorted(f"{s}\n" for s in torch._C._jit_get_all_schemas() if s.name.startswith("gornnt::"))
    (folder / "schemas.txt").write_text("".join(schemas))

    results, built = {}, modules()
    for name, (module, (first, *rest)) in built.items():
        loss = module(first.requires_grad_(), *rest)
        results[name] = dict(
            arguments=[first.detach(), *rest],
            loss=loss.detach(),
            gradient=torch.autograd.grad(loss, first)[0],
            repr=repr(module),
        )
    torch.save({name: module for name, (module, _) in built.items()}, folder / "modules.pt")
    torch.save({name: module.state_dict() for name, (module, _) in built.items()}, folder / "state_dicts.pt")

    for name, cls in PROGRAMS.items():
        program = cls()
        arguments = program.example()
        results[name] = dict(arguments=arguments, results=run(program, arguments))
        if cls is Scripted:
            script = torch.jit.script(program)
        else:
            script = torch.jit.trace(program, with_gradients(arguments), check_trace=False)
        save_script(script, folder / f"{name}.torchscript")

    batch = Joiner().example()[:-1]
    records = {
        "Report": gornnt.joint_rnnt_loss(*batch, return_report=True)[1],
        "Alignment": gornnt.joint_align(*batch),
        "Posteriors": gornnt.joint_posteriors(*batch),
    }
    results |= {name: dict(record._asdict()) for name, record in records.items()}
    torch.save(records, folder / "records.pt")
    # A model may keep its loss as a function, which a pickle then names.
    functions = {n: functools.partial(f) for n, f in names if inspect.isfunction(f) and "patch" not in n}
    torch.save(functions, folder / "functions.pt")
    torch.save(results, folder / "results.pt")


def export(folder):
    results = torch.load(folder / "results.pt", weights_only=True)
    for name, cls in PROGRAMS.items():
        if cls is not Scripted:
            program = torch.export.export(cls(), with_gradients(results[name]["arguments"]))
            for node in program.graph.nodes:
                node.meta.pop("stack_trace", None)  # which holds the writer's paths
            torch.export.save(program, folder / f"{name}.pt2")


if __name__ == "__main__":
    torch.manual_seed(0)
    (export if sys.argv[1:] == ["export"] else write)(Path(__file__).parent)
