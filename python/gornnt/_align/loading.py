"""Loads a transducer by its name, from a folder or from a .nemo file."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch.nn import Module

from .files import InputError

DEFAULT_MODEL = "nvidia/parakeet-tdt-0.6b-v3"


def choose_device(name: str | torch.device | None) -> torch.device:
    """By default a GPU, if there is one."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise InputError(
            f"the device is {name!r}, but must be cpu, cuda, or cuda with a number such as cuda:1"
        )
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"there is no device {device}: PyTorch finds {torch.cuda.device_count()} GPUs")
    return device


def load(name: str, device: torch.device) -> Module:
    path = Path(name)
    if path.is_dir() and not (path / "config.json").exists():
        archives = list(path.glob("*.nemo"))
        if len(archives) != 1:
            raise InputError(f"{name} holds no model: it has neither a config.json nor a single .nemo file")
        path = archives[0]
    if not path.exists() and (path.suffix == ".nemo" or name.startswith(("/", "."))):
        raise InputError(f"cannot load the model {name}: No such file or directory")
    try:
        model = (
            _nemo().restore_from(str(path), map_location=device) if path.suffix == ".nemo" else _by_name(name)
        )
    except (InputError, MemoryError):
        raise
    except Exception as error:  # each library on the way has its own, for a damaged file or a failed download
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(f"cannot load the model {name}: {cause}") from error
    module: Module = model.to(device)
    return module.eval()


def _by_name(name: str) -> Any:
    import transformers  # type: ignore[import-not-found]

    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        if Path(name).exists():
            raise
        if find_spec("nemo") is None:
            raise InputError(
                f"cannot load the model {name}: it is no folder, and Hugging Face has no such model for "
                "transformers or cannot be reached. A model that is only for NeMo needs nemo-toolkit[asr]"
            ) from error
        return _nemo().from_pretrained(name, map_location="cpu")
    if not hasattr(config, "blank_token_id"):
        raise InputError(f"{name} is not a transducer, but a model of type {config.model_type}")
    return transformers.AutoModel.from_pretrained(name, config=config)


def _nemo() -> Any:
    if find_spec("nemo") is None:
        raise InputError('a .nemo file needs NeMo: pip install "nemo-toolkit[asr]"')
    from nemo.collections.asr.models import ASRModel  # type: ignore[import-not-found]

    return ASRModel
