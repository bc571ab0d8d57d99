"""The GPU path from Python with no GPU: tensors in host memory go to the stand-in driver's devices."""

import shutil
import subprocess

import pytest
from batches import ROOT, run_python

PRELUDE = """
import ctypes, torch, gornnt
from batches import batch, joiner, step
from gornnt._binding import native
driver = ctypes.CDLL({library!r})
def on(index):
    native._place = lambda t: ({kind}, index, 7, 0)
def count(name):
    return driver.standin_get(name.encode())
"""


@pytest.fixture(scope="module")
def drivers():
    return subprocess.check_output(
        ["go", "run", "./internal/testdriver/standin/build"], cwd=ROOT, text=True
    ).strip()


@pytest.mark.parametrize(
    ("library", "kind", "use"),
    [
        ("libcuda.so.1", 1, "cuCtxPushCurrent_v2(ctypes.c_size_t(1))"),
        ("libamdhip64.so", 2, "hipSetDevice(0)"),
    ],
    ids=["cuda", "rocm"],
)
def test_each_call_goes_to_its_device_and_stream(drivers, library, kind, use):
    code = f"""
# On NVIDIA the joiner would find PyTorch's cuBLASLt, which needs a real driver.
cases = [(gornnt.rnnt_loss, batch()), (gornnt.joint_rnnt_loss, joiner())][:{kind}]
wants = [step(*case) for case in cases]
driver.{use}
for index in (1, 0, 1):
    on(index)
    for case, want in zip(cases, wants):
        own, other = count(f"LAUNCHES{{index}}"), count(f"LAUNCHES{{1 - index}}")
        torch.testing.assert_close(step(*case), want)
        assert count(f"LAUNCHES{{index}}") > own and count(f"LAUNCHES{{1 - index}}") == other
        assert driver.standin_device() == 0 and count("STREAM") == 7
"""
    run_python(PRELUDE.format(library=library, kind=kind) + code, LD_LIBRARY_PATH=drivers)


def test_the_gpu_kernels_16_bit_joiner_is_no_worse_than_unfused(drivers):
    code = """
from test_joiner import test_16_bits_are_no_worse_than_unfused as check
place, fused = native._place, gornnt.joint_rnnt_loss
def on_stand_in(loss, arguments, **options):
    on(0) if loss is fused else setattr(native, "_place", place)
    return step(loss, arguments, **options)
check.__globals__["step"] = on_stand_in
torch.manual_seed(0)
check("cpu", torch.float16, "relu", batches=12)
assert count("LAUNCHES0") > 0
"""
    run_python(PRELUDE.format(library="libamdhip64.so", kind=2) + code, LD_LIBRARY_PATH=drivers)


def install_rocm(drivers, folder, libraries):
    """Returns the prelude for a stand-in runtime that has these BLAS libraries for gfx942."""
    shutil.copy(f"{drivers}/libamdhip64.so.7", folder)
    for name in libraries:
        (folder / name / "library").mkdir(parents=True)
        (folder / name / "library/TensileLibrary_lazy_gfx942.dat").touch()
        (folder / f"lib{name}.so.1").symlink_to("libamdhip64.so.7")
    return PRELUDE.format(library=str(folder / "libamdhip64.so.7"), kind=2)


def test_a_faulty_blas_is_warned_of_and_changes_no_result(drivers, tmp_path):
    code = """
import pytest
driver.standin_targets(b"gfx942")
driver.standin_set(b"LT_FAULT", 2)  # hipBLASLt ignores the bias
inputs = joiner(dtype=torch.float32)
want = step(gornnt.joint_rnnt_loss, inputs)
on(0)
with pytest.warns(RuntimeWarning, match="avoids a faulty library.* hipBLASLt .* wrong"):
    torch.testing.assert_close(step(gornnt.joint_rnnt_loss, inputs), want)
assert count("rocblas_gemm_strided_batched_ex") > 0
"""
    run_python(install_rocm(drivers, tmp_path, ["hipblaslt", "rocblas"]) + code)


@pytest.mark.parametrize(("blas", "warned_in"), [([], (0, "forward")), (["hipblaslt"], (1, "backward"))])
def test_the_slow_gemm_is_warned_of_once(drivers, tmp_path, blas, warned_in):
    code = f"""
import warnings
driver.standin_targets(b"gfx942")
warned = []
for turn, (index, width) in enumerate([(0, 8), (0, 16), (1, 16), (0, 16)]):
    on(index)
    driver.standin_set(b"LT_LACKS", 3 if turn else 0)  # after the first shape: float16 into float32
    inputs = joiner(dtype=torch.float16, hidden=width)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loss = gornnt.joint_rnnt_loss(*inputs)
        forward = len(caught)
        loss.backward()
    assert all("without matrix instructions" in str(w.message) for w in caught)
    warned += [(turn, "forward")] * forward + [(turn, "backward")] * (len(caught) - forward)
assert warned == [{warned_in!r}], warned
"""
    run_python(install_rocm(drivers, tmp_path, blas) + code)


def test_the_pruned_recipe(drivers):
    code = """
from functools import partial
from k2_cases import inputs, recipe
torch.manual_seed(0)
arguments, loss = inputs(dtype=torch.float32), partial(recipe, gornnt.k2)
want = step(loss, arguments)
on(0)
gornnt.k2._boundary.on_gpu = lambda t: True
for validate in (True, False):
    torch.testing.assert_close(step(loss, arguments, validate=validate), want)
assert count("LAUNCHES0") > 0
"""
    run_python(PRELUDE.format(library="libamdhip64.so", kind=2) + code, LD_LIBRARY_PATH=drivers)
