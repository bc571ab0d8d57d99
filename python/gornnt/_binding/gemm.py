"""Warns, once in a process, that a joiner's GEMMs have gone to the slow kernel, or past a faulty BLAS."""

import warnings

from . import abi
from .library import call

_warned = False


def check(problem: abi.Problem) -> None:
    """Follows each of a joiner's steps, since a BLAS may lack the GEMMs of just one type or shape."""
    global _warned
    if _warned or problem.device_type == abi.CPU:
        return
    try:
        call("rnnt_check_gemm", problem)
    except RuntimeError as trouble:
        _warned = True
        warnings.warn(f"{trouble}. `rnnt doctor` shows the GEMM in use.", RuntimeWarning, stacklevel=2)
