"""What the releases promised. Each wrote its folder in released/, which must never be written again."""

import inspect
import operator
import runpy
from functools import partial
from pathlib import Path

import gornnt
import gornnt.speechbrain
import gpuext
import pytest
import torch
from batches import assert_same, batch, joiner, step

RELEASED = Path(__file__).with_name("released")
RELEASES = "0.1.0", "0.2.0"
PROGRAMS = runpy.run_path(str(RELEASED / "0.2.0/programs.py"))
TRACED = "logits", "joiner", "scores", "recipe"
MODULES = "RNNTLoss", "TDTLoss", "MultiblankLoss", "JointRNNTLoss"

pytestmark = pytest.mark.filterwarnings("ignore:.*cannot be fused")


def lines(name):
    return [
        pytest.param(line, id=f"{path.parent.name}-{line.split('(')[0]}")
        for path in sorted(RELEASED.glob(f"*/{name}"))
        for line in path.read_text().splitlines()
    ]


def parse(line):
    path, parameters = line.removesuffix(")").split("(", 1)
    return path, inspect.signature(eval(f"lambda {parameters}: None")).parameters


def takes_any_keyword(parameters):
    return any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def check_signature(package, line):
    path, then = parse(line)
    name = path.removesuffix(".forward")
    module, _, member = name.rpartition(".")
    assert member in (getattr(package, module) if module else package).__all__
    now = inspect.signature(operator.attrgetter(path)(package)).parameters
    for i, old in enumerate(then.values()):
        if old.kind is old.VAR_KEYWORD:  # the line spells out what it took
            continue
        if old.kind is old.KEYWORD_ONLY and old.name not in now:
            assert takes_any_keyword(then) and takes_any_keyword(now), old.name
            continue
        new = now[old.name]
        assert new.default == old.default, old.name
        if old.kind is old.KEYWORD_ONLY:
            assert new.kind in (new.KEYWORD_ONLY, new.POSITIONAL_OR_KEYWORD), old.name
        else:
            assert (new.kind, list(now)[i]) == (old.kind, old.name)
    added = [p for p in now.values() if p.name not in then and p.kind is not p.VAR_KEYWORD]
    assert [p.name for p in added if p.default is p.empty] == []


@pytest.mark.parametrize("line", lines("signatures.txt"))
def test_signatures(line):
    check_signature(gornnt, line)


@pytest.mark.parametrize("line", lines("gpuext_signatures.txt"))
def test_gpuexts_signatures(line):
    check_signature(gpuext, line)


def released_defaults(name):
    signatures = dict(map(parse, (RELEASED / "0.2.0/signatures.txt").read_text().splitlines()))
    return {p.name: p.default for p in signatures[name].values() if p.default is not p.empty}


def without_layer():
    encoder_out, predictor_out, _, _, *indices = joiner()
    return [encoder_out, predictor_out, *indices]


def scores():
    logits, _, *lengths = batch()
    return [logits[..., 0], logits[:, :, 1:, 1], *lengths]


CALLS = {
    "rnnt_loss": (batch, {}),
    "tdt_loss": (partial(batch, extra=2), {"durations": [0, 1]}),
    "multiblank_loss": (batch, {"big_blank_durations": [2]}),
    "lattice_loss": (scores, {}),
    "align": (batch, {}),
    "posteriors": (batch, {}),
    "joint_rnnt_loss": (joiner, {}),
    "joint_align": (joiner, {}),
    "joint_posteriors": (joiner, {}),
    "tiled_rnnt_loss": (lambda: [torch.mul, *without_layer()], {}),
    "RNNTLoss": (batch, {}),
    "TDTLoss": (partial(batch, extra=2), {"durations": [0, 1]}),
    "MultiblankLoss": (batch, {"big_blank_durations": [2]}),
    "JointRNNTLoss": (without_layer, {"hidden_size": 8, "vocab_size": 9}),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_takes_each_released_option_and_has_its_default(name):
    """A signature can be set by hand, or end in **options, and so differ from what a call does."""
    make, required = CALLS[name]
    arguments, results = make(), []
    for options in (required, required | released_defaults(name)):
        torch.manual_seed(0)
        function = getattr(gornnt, name)
        result = function(**options)(*arguments) if name in MODULES else function(*arguments, **options)
        results.append(result if isinstance(result, torch.Tensor) else list(result))
    assert_same(*results)


@pytest.mark.parametrize("line", lines("schemas.txt"))
def test_a_released_operators_arguments_are_a_prefix_of_todays(line):
    """Saved programs pass arguments by position or by name, and leave out those that have their defaults."""
    then = torch._C.parse_schema(line)
    now = getattr(torch.ops.gornnt, then.name.removeprefix("gornnt::")).default._schema
    count = len(then.arguments)

    def described(arguments):
        return [(a.name, str(a.type), a.kwarg_only) for a in arguments]

    assert described(now.arguments[:count]) == described(then.arguments)
    assert described(now.returns) == described(then.returns)
    for new, old in zip(now.arguments, then.arguments, strict=False):
        if old.has_default_value():
            assert new.has_default_value() and new.default_value == old.default_value, old.name
    assert all(added.has_default_value() for added in now.arguments[count:])


def load(release, name, weights_only=True):
    return torch.load(RELEASED / release / name, weights_only=weights_only)


def check_module(module, want):
    first, *rest = want["arguments"]
    got = step(module, [first.requires_grad_(), *rest])
    torch.testing.assert_close(got, [want["loss"], want["gradient"]])
    assert repr(module) == want["repr"]


@pytest.mark.parametrize("release", RELEASES)
def test_pickled_modules(release):
    modules, results = load(release, "modules.pt", weights_only=False), load(release, "results.pt")
    assert modules.keys() >= set(MODULES)
    for name, module in modules.items():
        check_module(module, results[name])


def test_a_pickled_module_takes_the_options_that_came_later():
    module = load("0.1.0", "modules.pt", weights_only=False)["JointRNNTLoss"]
    module.return_report = True
    assert module(*load("0.1.0", "results.pt")["JointRNNTLoss"]["arguments"])[1].cells.tolist() == [12, 6]


def test_a_state_dict_of_the_first_release():
    module = gornnt.JointRNNTLoss(5, 8, activation="relu", dropout=0.25, blank=0, hat=True).eval()
    module.load_state_dict(load("0.1.0", "state_dict.pt"))
    check_module(module, load("0.1.0", "results.pt")["JointRNNTLoss"])


def test_state_dicts():
    states, results = load("0.2.0", "state_dicts.pt"), load("0.2.0", "results.pt")
    for name, (module, _) in PROGRAMS["modules"]().items():
        module.load_state_dict(states[name])
        check_module(module, results[name])


@pytest.mark.parametrize("name", ["Report", "Alignment", "Posteriors"])
def test_a_pickled_record(name):
    record, fields = load("0.2.0", "records.pt", weights_only=False)[name], load("0.2.0", "results.pt")[name]
    assert isinstance(record, getattr(gornnt, name))
    assert_same({field: getattr(record, field) for field in fields}, fields)
    assert_same(list(record), list(fields.values()))  # programs unpack it, so its length may not grow


def test_pickled_functions():
    functions = load("0.2.0", "functions.pt", weights_only=False)
    assert "k2.rnnt_loss_pruned" in functions
    for name, function in functions.items():
        assert function.func is operator.attrgetter(name)(gornnt), name


def check_program(program, name):
    want = load("0.2.0", "results.pt")[name]
    torch.testing.assert_close(PROGRAMS["run"](program, want["arguments"]), want["results"])


@pytest.mark.parametrize("name", [*TRACED, "scripted"])
def test_a_programs_source(name):
    check_program(PROGRAMS["PROGRAMS"][name](), name)


@pytest.mark.skipif(not hasattr(torch.jit, "load"), reason="this PyTorch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")
@pytest.mark.parametrize("name", [*TRACED, "scripted"])
def test_a_saved_torchscript_program(name):
    check_program(torch.jit.load(RELEASED / f"0.2.0/{name}.torchscript"), name)


@pytest.mark.skipif(torch.__version__ < "2.11", reason="PyTorch cannot load what a later release exported")
@pytest.mark.parametrize("name", TRACED)
def test_a_saved_exported_program(name):
    check_program(torch.export.load(RELEASED / f"0.2.0/{name}.pt2").module(), name)
