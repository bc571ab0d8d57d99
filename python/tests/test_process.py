"""Go inside CPython: forks, signals, cores, limits, and the choice of driver."""

import multiprocessing
import os
import re
import resource
import signal
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import gornnt
import pytest
import torch
from batches import assert_same, batch, joiner, run_python, step
from gornnt._binding import native


def isolated(function, *arguments):
    """Runs a function in a process that has not loaded the library. One import of PyTorch serves them all."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pytest", "torch"])
    with ProcessPoolExecutor(1, context, signal.alarm, (240,)) as pool:
        return pool.submit(function, *arguments).result()


def need_two_cores():
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("there is one core")


def threaded_batch():
    return batch(frames=(60, 50), labels=(20, 15), vocab=200)


def long_joiner(frames):
    """A step takes about a second of one core for each 100 frames, and little memory."""
    return joiner(frames=(frames,), labels=(200,), vocab=2000, hidden=512)


class Alignments(torch.utils.data.Dataset):
    def __init__(self):
        self.batches = [threaded_batch() for _ in range(4)]

    def __getitem__(self, i):
        return gornnt.align(*self.batches[i]).frames.tolist()

    def __len__(self):
        return len(self.batches)


def epochs():
    data = Alignments()
    loader = torch.utils.data.DataLoader(
        data, None, num_workers=2, multiprocessing_context="fork", timeout=200
    )
    for _ in range(3):
        assert list(loader) == [data[i] for i in range(len(data))]


def test_data_loader_workers_align_in_every_epoch():
    isolated(epochs)


def signals_handled(before_first_call):
    if not before_first_call:
        step(gornnt.rnnt_loss, batch())
    # Python runs a handler once for any number of pending signals, but writes a byte for each.
    received, wakeup = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(wakeup)
    signal.signal(signal.SIGURG, lambda *_: None)
    step(gornnt.joint_rnnt_loss, long_joiner(10))  # Go would preempt it with SIGURG
    for _ in range(3):
        signal.raise_signal(signal.SIGURG)
    os.write(wakeup, b".")
    return os.read(received, 1000).count(signal.SIGURG)


@pytest.mark.parametrize("before_first_call", [True, False])
def test_sigurg_is_the_programs(before_first_call):
    assert isolated(signals_handled, before_first_call) == 3


def test_threads_use_every_core_under_omp_proc_bind():
    need_two_cores()
    code = """
import os, torch, gornnt
from batches import batch
arguments = batch(frames=(60, 50), labels=(20, 15), vocab=200)
torch.get_num_threads()  # LLVM's OpenMP binds this thread only now
before, bound = set(os.listdir("/proc/self/task")), os.sched_getaffinity(0)
gornnt.rnnt_loss(*arguments)
assert len(bound) == 1 and os.sched_getaffinity(0) == bound
print(max(len(os.sched_getaffinity(int(t))) for t in set(os.listdir("/proc/self/task")) - before))
"""
    out = run_python(code, OMP_PROC_BIND="true", OMP_PLACES="threads")
    assert int(out) == len(os.sched_getaffinity(0))


def flushing(from_the_start):
    torch.set_num_threads(2)
    arguments = threaded_batch()

    def gradient():
        tiny = torch.tensor(1e-33)
        return torch.autograd.grad(gornnt.rnnt_loss(*arguments), arguments[0], tiny)[0].view(torch.int32)

    if not from_the_start:
        gradient()
    torch.set_flush_denormal(True)
    runs = [gradient() for _ in range(10)]
    assert torch.tensor(1e-30) * 1e-10 == 0  # the caller's mode is as it was
    torch.set_flush_denormal(False)
    want = gradient()
    assert ((want > 0) & (want < 1 << 23)).any()  # denormals
    for got in runs:
        assert_same(got, want)


@pytest.mark.parametrize("from_the_start", [True, False])
def test_flushing_denormals_changes_no_result(from_the_start):
    isolated(flushing, from_the_start)


def interruptions():
    torch.set_num_threads(2)
    small, endless = batch(), long_joiner(5000)
    want = step(gornnt.rnnt_loss, small)

    def work_until(exception, number, function):
        """The CPU time from the signal to the exception, which a busy machine does not stretch."""
        sent, start = [], time.process_time()

        def send():
            while time.process_time() < start + 0.1:
                time.sleep(0.01)
            sent.append(time.process_time())
            os.kill(os.getpid(), number)

        threading.Thread(target=send).start()
        with pytest.raises(exception):
            function()
        return time.process_time() - sent[0]

    signal.signal(signal.SIGINT, signal.default_int_handler)
    assert work_until(KeyboardInterrupt, signal.SIGINT, lambda: gornnt.joint_rnnt_loss(*endless)) < 2
    assert_same(step(gornnt.rnnt_loss, small), want)

    # A handler that returns lets the call go on, and may itself call a loss. Any exception stops the call.
    def handler(*_):
        assert_same(step(gornnt.rnnt_loss, small), want)
        signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
        signal.setitimer(signal.ITIMER_REAL, 0.2)

    signal.signal(signal.SIGTERM, handler)
    assert work_until(ZeroDivisionError, signal.SIGTERM, lambda: gornnt.joint_align(*endless)) < 3


def test_ctrl_c_stops_a_long_call():
    isolated(interruptions)


def limited():
    torch.set_num_threads(1)
    arguments, (unlimited, hard) = batch(), resource.getrlimit(resource.RLIMIT_AS)
    for spare in 2, 600:
        used = int(re.search(r"VmSize:\s*(\d+)", Path("/proc/self/status").read_text())[1]) >> 10
        resource.setrlimit(resource.RLIMIT_AS, ((used + spare) << 20, hard))
        with pytest.raises(RuntimeError, match=f"ulimit -v.* {used + spare} MiB"):
            gornnt.rnnt_loss(*arguments)
    resource.setrlimit(resource.RLIMIT_AS, (unlimited, hard))
    assert gornnt.rnnt_loss(*arguments).isfinite()


def test_too_little_address_space_names_the_limit():
    isolated(limited)


@pytest.mark.parametrize(("hip", "device_type"), [(None, 1), ("7.0", 2)])
def test_pytorchs_build_chooses_the_driver(monkeypatch, hip, device_type):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(native, "_stream", lambda index: 40 + index)
    assert native._place(SimpleNamespace(is_cuda=True, get_device=lambda: 3)) == (device_type, 3, 43, 0)


def test_threads_follow_pytorch(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 5)
    assert native._place(torch.zeros(1))[3] == 5


def test_import_without_pytorch_says_what_to_install():
    code = "import sys; sys.modules['torch'] = None\ntry: import gornnt\nexcept ImportError as e: print(e)"
    assert "needs PyTorch" in run_python(code)
