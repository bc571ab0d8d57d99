"""The rnnt command reads what NumPy and safetensors write, and they read what it writes."""

import json
import shutil
import subprocess
import zipfile

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from batches import ROOT, snippets
from tools import missing


@pytest.fixture(scope="module")
def rnnt(tmp_path_factory):
    """Installs the command, and runs it outside the checkout."""
    if not shutil.which("go"):
        missing("no go")
    folder = tmp_path_factory.mktemp("command")
    subprocess.run(["go", "build", "-o", folder / "rnnt", "./cmd/rnnt"], cwd=ROOT, check=True)

    def run(*args, status=0):
        done = subprocess.run(
            [folder / "rnnt", *args, "--json"],
            cwd=folder,
            capture_output=True,
            text=True,
            timeout=60,
            check=False,
        )
        assert done.returncode == status, done.stderr
        return json.loads(done.stdout) if status == 0 else done.stderr

    return run


@pytest.fixture
def batch():
    random = np.random.default_rng(0)
    return {
        "logits": 2 * random.standard_normal((3, 6, 4, 5)),
        "targets": random.integers(0, 4, (3, 3)),
        "logit_lengths": np.array([6, 1, 4]),
        "target_lengths": np.array([3, 2, 0]),
    }


def textbook(batch):
    """Returns the costs and the gradient of their sum, by autograd in float64."""
    logits = torch.as_tensor(batch["logits"]).double().requires_grad_()
    costs = []
    for scores, labels, frames, count in zip(
        logits.log_softmax(-1),
        batch["targets"],
        batch["logit_lengths"],
        batch["target_lengths"],
        strict=True,
    ):
        alpha = {}
        for t, u in np.ndindex(int(frames), int(count) + 1):
            ways = [alpha[t - 1, u] + scores[t - 1, u, -1]] if t else []
            ways += [alpha[t, u - 1] + scores[t, u - 1, int(labels[u - 1])]] if u else []
            alpha[t, u] = torch.stack(ways).logsumexp(0) if ways else 0
        costs.append(-alpha[t, u] - scores[t, u, -1])
    sum(costs).backward()
    return [cost.item() for cost in costs], logits.grad


def assert_close(got, want, tolerance):
    np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance, equal_nan=False)


LAYOUTS = {
    "plain": lambda a: a,
    "fortran": np.asfortranarray,
    "big-endian": lambda a: a.astype(a.dtype.newbyteorder(">")),
}


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(np.float64, 1e-12), (np.float32, 1e-5), (np.float16, 1e-3)],
)
def test_numpy_round_trip(rnnt, batch, tmp_path, save, layout, dtype, tolerance):
    batch["logits"] = batch["logits"].astype(dtype)
    costs, grads = textbook(batch)
    extra = {
        "names": np.array(["a", "bc"]),
        "config": {"lr": 1},
        "größe": np.zeros(2, [("x", "c8")]),
    }
    save(
        tmp_path / "in.npz",
        **extra,
        **{name: LAYOUTS[layout](a) for name, a in batch.items()},
    )

    printed = rnnt("loss", tmp_path / "in.npz", "--grads", tmp_path / "out.npz")
    assert list(printed) == ["costs"]
    assert_close(printed["costs"], costs, min(tolerance, 1e-5))
    with np.load(tmp_path / "out.npz") as out:
        assert out["grads"].dtype == dtype
        assert_close(out["grads"], grads, tolerance)
        assert np.array_equal(out["costs"], np.array(printed["costs"], out["costs"].dtype))


@pytest.mark.parametrize("dtype", ["i1", "i2", "i4", "u1", "u2", "u4", "u8"])
def test_integer_types(rnnt, batch, tmp_path, dtype):
    costs, _ = textbook(batch)
    batch["targets"][2] = -100  # padding, which wraps in the unsigned types
    np.savez(
        tmp_path / "in.npz",
        **{name: a if name == "logits" else a.astype(dtype) for name, a in batch.items()},
    )
    assert_close(rnnt("loss", tmp_path / "in.npz")["costs"], costs, 1e-12)


@pytest.mark.parametrize("version", [(2, 0), (3, 0)])
def test_later_npy_versions(rnnt, batch, tmp_path, version):
    with zipfile.ZipFile(tmp_path / "in.npz", "w") as archive:
        for name, array in batch.items():
            with archive.open(name + ".npy", "w") as member:
                np.lib.format.write_array(member, array, version)
    assert_close(rnnt("loss", tmp_path / "in.npz")["costs"], textbook(batch)[0], 1e-12)


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [
        (torch.float64, 1e-12),
        (torch.float32, 1e-5),
        (torch.float16, 1e-3),
        (torch.bfloat16, 4e-3),
        (torch.float8_e4m3fn, 1e-5),
        (torch.float8_e5m2, 1e-5),
    ],
)
def test_safetensors_round_trip(rnnt, batch, tmp_path, dtype, tolerance):
    tensors = {name: torch.from_numpy(a) for name, a in batch.items()}
    tensors["logits"] = tensors["logits"].to(dtype)
    costs, grads = textbook(tensors)
    extra = {
        "mask": torch.ones(3, dtype=torch.bool),
        "none": torch.ones(0),
        "z": torch.ones((), dtype=torch.complex64),
    }
    safetensors.torch.save_file(tensors | extra, tmp_path / "in.safetensors", metadata={"format": "pt"})

    printed = rnnt("loss", tmp_path / "in.safetensors", "--grads", tmp_path / "out.safetensors")
    assert_close(printed["costs"], costs, min(tolerance, 1e-5))
    out = safetensors.torch.load_file(tmp_path / "out.safetensors")["grads"]
    assert out.dtype == (dtype if dtype.itemsize > 1 else torch.float32)
    assert_close(out.double(), grads, tolerance)

    rnnt("loss", tmp_path / "in.safetensors", "--grads", tmp_path / "out.npy")
    assert np.array_equal(np.load(tmp_path / "out.npy"), out.double().numpy())


def test_the_manuals_snippet(rnnt, batch, tmp_path, monkeypatch):
    (block,) = snippets("docs/reference/command.md", "python")
    monkeypatch.chdir(tmp_path)
    exec(block, {name: torch.from_numpy(a) for name, a in batch.items()})
    for name in "batch.safetensors", "batch.npz":
        assert_close(rnnt("loss", tmp_path / name)["costs"], textbook(batch)[0], 1e-12)


def test_contents_decide_the_format(rnnt, batch, tmp_path):
    safetensors.numpy.save_file(batch, tmp_path / "misnamed.npz")
    assert_close(rnnt("loss", tmp_path / "misnamed.npz")["costs"], textbook(batch)[0], 1e-12)


def test_align_finds_a_planted_path(rnnt, tmp_path):
    frames, targets = [1, 1, 4], [2, 0, 1]
    logits = np.zeros((1, 6, 4, 4))
    logits[..., -1] = 10
    logits[0, frames, range(3), targets] = 20
    np.savez(
        tmp_path / "in.npz",
        logits=logits,
        targets=[[*targets, -1]],
        logit_lengths=[6],
        target_lengths=[3],
    )
    printed = rnnt("align", tmp_path / "in.npz")
    assert printed["frames"] == [[*frames, -1]]
    assert_close(
        printed["scores"],
        [-6 * np.log1p(3 * np.exp(-10)) - 3 * np.log1p(np.exp(-10) + 2 * np.exp(-20))],
        1e-9,
    )


MISTAKES = {
    "torch.save": lambda f, b: torch.save({name: torch.from_numpy(a) for name, a in b.items()}, f),
    "as torch.save": lambda f, b: torch.save(b, f, _use_new_zipfile_serialization=False),
    "numpy.savez": lambda f, b: np.save(f, b["logits"]),
    '"arr_0", "arr_1"': lambda f, b: np.savez(f, *b.values()),
    "ragged": lambda f, b: np.savez(f, **b | {"targets": np.array([[1, 2, 3], [1, 2], []], object)}),
    'logits: its type "c16"': lambda f, b: np.savez(f, **b | {"logits": b["logits"].astype(complex)}),
    "cut short": lambda f, b: (np.savez_compressed(f, **b), f.truncate(1000)),
}


@pytest.mark.parametrize("cause", MISTAKES)
def test_mistakes_name_the_file_and_the_cause(rnnt, batch, tmp_path, cause):
    path = tmp_path / "in.npz"
    with path.open("wb") as file:
        MISTAKES[cause](file, batch)
    message = rnnt("loss", path, status=2)
    assert message.startswith(f"rnnt: {path}: ")
    assert cause in message.removeprefix(f"rnnt: {path}: ")


def test_sample_is_what_its_generator_writes(rnnt):
    made = subprocess.run(
        ["go", "run", "./testdata/gensample"], cwd=ROOT, capture_output=True, check=True
    ).stdout
    path = ROOT / "testdata/sample.safetensors"
    assert made == path.read_bytes()
    assert_close(rnnt("loss", path)["costs"], textbook(safetensors.numpy.load(made))[0], 1e-5)
