"""The RNN-Transducer loss and its variants for PyTorch, on the CPU and on NVIDIA and AMD GPUs."""

from importlib.util import find_spec as _find_spec

if _find_spec("torch") is None:
    raise ModuleNotFoundError(
        "gornnt needs PyTorch 2.4 or later: install the build for your hardware (CUDA, ROCm or CPU)",
        name="torch",
    )

from . import k2
from ._align.words import Word, align_words
from ._decoding import align, joint_align, joint_posteriors, posteriors
from ._divergence import joint_kl_loss
from ._joint_batch import JointBatch
from ._losses import joint_rnnt_loss, lattice_loss, multiblank_loss, rnnt_loss, tdt_loss
from ._modules import JointRNNTLoss, MultiblankLoss, RNNTLoss, TDTLoss
from ._patch import joint_batch, patch, unpatch
from ._results import Alignment, Posteriors, Report
from ._tiled import tiled_rnnt_loss

__version__ = "0.3.0"

__all__ = [
    "Alignment",
    "JointBatch",
    "JointRNNTLoss",
    "MultiblankLoss",
    "Posteriors",
    "RNNTLoss",
    "Report",
    "TDTLoss",
    "Word",
    "align",
    "align_words",
    "joint_align",
    "joint_batch",
    "joint_kl_loss",
    "joint_posteriors",
    "joint_rnnt_loss",
    "k2",
    "lattice_loss",
    "multiblank_loss",
    "patch",
    "posteriors",
    "rnnt_loss",
    "tdt_loss",
    "tiled_rnnt_loss",
    "unpatch",
]
