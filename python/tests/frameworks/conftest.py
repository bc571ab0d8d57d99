"""These tests run in the environment of scripts/setup.d/70-frameworks.sh, and fetch nothing."""

import gc
import os
import sys

import pytest
import torch

os.environ["HF_HUB_OFFLINE"] = "1"
# SpeechBrain's own loss is a set of Numba CUDA kernels. Numba's simulator runs them on the host.
os.environ["NUMBA_ENABLE_CUDASIM"] = "1"
# The models are so small that a second thread only waits. With OpenMP, Numba would reset PyTorch's count.
os.environ.update(OMP_NUM_THREADS="1", NUMBA_THREADING_LAYER="workqueue")
torch.set_num_threads(1)


@pytest.fixture(autouse=True, scope="session")
def _quick_collections():
    """A full garbage collection would take a second to walk all that the frameworks have imported."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    """accelerate keeps its settings for the whole process, and a Trainer sets them."""
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture(autouse=True)
def routes(monkeypatch):
    """The ways in which a patched model or a module has computed a loss: "fused", "tiled" and "stored"."""
    from gornnt import JointBatch
    from gornnt._frameworks import step
    from gornnt._joints import loss, route

    taken = set()

    def spy(owner, name, way):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **kwargs: taken.add(way) or function(*args, **kwargs))

    spy(JointBatch, "loss", "fused")
    spy(route, "tiled_loss", "tiled")
    spy(step, "stored_loss", "stored")
    spy(loss, "stored_loss", "stored")
    return taken


@pytest.fixture
def without_onednn(monkeypatch):
    """Under autocast PyTorch gives the decoder's LSTM to oneDNN in bfloat16, which fails without AVX-512."""
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
