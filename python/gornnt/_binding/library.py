"""Loads the C library, calls it, and lets Python's signal handlers run while it works."""

import ctypes
import functools
import resource
import threading
from collections.abc import Generator
from pathlib import Path

import torch

from . import abi


@functools.cache
def _library() -> ctypes.CDLL:
    path = Path(__file__).parents[1] / "librnnt.so"
    if not path.exists():
        raise RuntimeError(f"{path} is missing: install the package with pip, which builds it")
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        limit = resource.getrlimit(resource.RLIMIT_AS)[0]
        if limit == resource.RLIM_INFINITY:
            raise
        hint = f"This process's address space (ulimit -v, RLIMIT_AS) is limited to {limit >> 20} MiB"
        raise RuntimeError(f"{error}. {hint}") from None
    library.rnnt_last_error.restype = ctypes.c_char_p
    return library


class _Signals:
    """Runs the handlers of pending signals during the main thread's long calls on the CPU.

    The call stops if a handler raises, as Ctrl-C's does.
    """

    def __init__(self) -> None:
        self._thread: int | None = None
        self._raised: list[BaseException] = []

    def watch(self) -> None:
        thread = threading.get_ident()
        if thread != self._thread and thread == threading.main_thread().ident:  # which a fork can change
            checks = self._checks()
            next(checks)
            check = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(checks.send)
            _library().rnnt_set_interrupt(check, None)
            self._check, self._thread = check, thread

    def _checks(self) -> Generator[int, None, None]:
        # A function would run the handlers as it is entered, before any `try`, and ctypes would
        # drop their exception. A generator is resumed inside its `try`.
        try:
            yield 0
            while True:
                yield ctypes.pythonapi.PyErr_CheckSignals()
        except GeneratorExit:
            raise
        except BaseException as error:
            self._thread = None  # the next call needs a new generator
            self._raised.append(error)
        yield 1

    def take_exception(self) -> BaseException:
        return self._raised.pop()


_signals = _Signals()


def call(function: str, problem: abi.Problem, *arguments: object) -> None:
    library = _library()
    if problem.device_type == abi.CPU:
        _signals.watch()
    if status := getattr(library, function)(ctypes.byref(problem), *arguments):
        if status == abi.INTERRUPTED:
            raise _signals.take_exception()
        error = torch.cuda.OutOfMemoryError if status == abi.OUT_OF_MEMORY else RuntimeError
        raise error(library.rnnt_last_error().decode(errors="replace"))
