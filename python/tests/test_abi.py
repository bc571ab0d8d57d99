"""The binding's structs and numbers against rnnt.h, and how often a step enters the library."""

import ctypes
import inspect
import re
import subprocess

import gornnt
import numpy as np
import pytest
import torch
from batches import ROOT, assert_same, batch, joiner, step
from gornnt._binding import abi, native
from gornnt._options import CHOICES, DIVERGENCE_CHOICES

STRUCTS = abi.Tensor, abi.Problem, abi.Workspace, abi.Gradients, abi.DivergenceOptions
C_TYPES = {
    ctypes.c_int32: "int32_t",
    ctypes.c_int64: "int64_t",
    ctypes.c_uint64: "uint64_t",
    ctypes.c_double: "double",
    ctypes.c_void_p: "void *",
    ctypes.POINTER(ctypes.c_int64): "const int64_t *",
    ctypes.c_int64 * 4: "int64_t *",
    abi.Tensor: "rnnt_tensor",
}


def test_structs_and_numbers_are_the_headers():
    claims = []
    for struct in STRUCTS:
        name = "rnnt" + re.sub("([A-Z])", r"_\1", struct.__name__).lower()
        claims.append(f"sizeof({name}) == {ctypes.sizeof(struct)}")
        for field, kind in struct._fields_:
            claims.append(f"offsetof({name}, {field}) == {getattr(struct, field).offset}")
            claims.append(f"_Generic((({name} *)0)->{field}, {C_TYPES[kind]}: 1, default: 0)")
    for choices in CHOICES.values():
        claims += [f"RNNT_{choice.upper()} == {i}" for i, choice in enumerate(choices)]
    for choices in DIVERGENCE_CHOICES.values():
        claims += [f"RNNT_{choice.upper()} == {i}" for choice, i in choices.items()]
    numbers = {name: n for name, n in vars(abi).items() if re.fullmatch("[A-Z].*", name) and type(n) is int}
    claims += [f"RNNT_{name} == {n}" for name, n in numbers.items()]
    source = '#include "rnnt.h"\n' + "".join(f'_Static_assert({c}, "{c}");\n' for c in claims)
    command = ["cc", "-fsyntax-only", "-I", ROOT / "capi", "-x", "c", "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_packed_formats_are_the_structs():
    for rank, packer in enumerate(abi.TENSOR_FORMATS):
        shape = (5, 6, 7, 8)[:rank]
        assert packer.pack(2**40, 3, rank, *shape) == bytes(abi.Tensor(2**40, 3, rank, shape))
    assert abi.WORKSPACE_FORMAT.pack(1, 2, 3, 4) == bytes(abi.Workspace(1, 2, 3, 4))


def test_torchscripts_function_has_every_argument():
    ours, scripted = (
        inspect.signature(f).parameters.values()
        for f in (gornnt.rnnt_loss, gornnt.rnnt_loss.__prepare_scriptable__())
    )
    assert [(p.name, p.default) for p in ours] == [(p.name, p.default) for p in scripted]


@pytest.mark.parametrize(
    ("loss", "make", "options"),
    [(gornnt.rnnt_loss, batch, {}), (gornnt.joint_rnnt_loss, joiner, {"dropout": 0.1})],
    ids=["logits", "joiner"],
)
def test_a_step_enters_the_library_twice(monkeypatch, device, loss, make, options):
    step(loss, make(device), **options)
    entered, call = [], native.call
    monkeypatch.setattr(native, "call", lambda name, *rest: entered.append(name) or call(name, *rest))
    step(loss, make(device), **options)
    assert entered == ["rnnt_forward", "rnnt_backward"]


def test_cached_sizes_follow_shapes_types_and_threads(monkeypatch):
    for threads in (1, 4):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        for dtype in (torch.bfloat16, torch.float64):
            for shape in ({}, {"hidden": 300}, {"vocab": 300}, {"frames": (70, 4, 6)}):
                assert all(
                    t.isfinite().all() for t in step(gornnt.joint_rnnt_loss, joiner("cpu", dtype, **shape))
                )


@pytest.mark.parametrize("penalty", [torch.tensor(0.25), np.array(0.25)], ids=["tensor", "array"])
def test_an_option_that_changes_in_place_is_not_cached(penalty):
    arguments = batch()
    for value in (0.25, 0.5):
        penalty[()] = value
        assert_same(*(gornnt.rnnt_loss(*arguments, delay_penalty=p) for p in (penalty, value)))


def test_the_cache_keeps_an_integer_apart_from_an_equal_float():
    gornnt.rnnt_loss(*batch(), blank=0)
    with pytest.raises(TypeError, match="blank is 0.0"):
        gornnt.rnnt_loss(*batch(), blank=0.0)
    with pytest.raises(TypeError, match="blank is 18446744073709551616"):
        gornnt.rnnt_loss(*batch(), blank=2**64)
