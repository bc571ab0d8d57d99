"""Builds the release, and uses it as someone with no checkout, compiler or GPU runtime would."""

import json
import math
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
from batches import ROOT, snippets
from tools import tool

LIBC = {"libc.so.6", "libpthread.so.0", "libdl.so.2", "ld-linux-x86-64.so.2", "ld-linux-aarch64.so.1"}

# With equal logits, each of the C(T - 1 + U, U) alignments takes T + U steps of probability 1 / V.
T, U, V = 5, 3, 7
UNIFORM_COST = (T + U) * math.log(V) - math.log(math.comb(T - 1 + U, U))

# The loader asks this module about each file that it is going to try.
HIDE_RUNTIMES = r"""
#define _GNU_SOURCE
#include <link.h>
#include <string.h>
unsigned la_version(unsigned version) { return version; }
char *la_objsearch(const char *name, uintptr_t *cookie, unsigned flag) {
  const char *hidden[] = {"libomp", "libgomp", "libiomp", "libcu", "libnv", "libamd", "libhip", "libhsa"};
  for (int i = 0; i < 8; i++)
    if (strstr(name, hidden[i])) return NULL;
  return (char *)name;
}
"""

UNDER_TORCH = f"""
import json, torch, gornnt
sizes = torch.tensor([{T}], dtype=torch.int32), torch.tensor([{U}], dtype=torch.int32)
targets = torch.tensor([[1, 2, 3]], dtype=torch.int32)
logits = torch.zeros(1, {T}, {U + 1}, {V}, requires_grad=True)
loss = gornnt.rnnt_loss(logits, targets, *sizes, blank=0)
loss.backward()
print(json.dumps([torch.__version__, gornnt.__file__, loss.item(), logits.grad[..., 0].sum().item()]))
"""


def run(*command, cwd, env=None):
    done = subprocess.run([str(word) for word in command], cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def new_environment(folder, requirement, *pip_flags, env=None):
    run(sys.executable, "-m", "venv", "--without-pip", folder, cwd=folder)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
    run(*pip, "install", "-q", *pip_flags, requirement, cwd=folder, env=env)
    return folder


def site_packages(environment):
    return next(environment.glob("lib/python3*/site-packages"))


def check_under_torch(python, environment, site=None):
    site = site or site_packages(environment)
    out = run(python, "-c", UNDER_TORCH, cwd=environment, env={"PYTHONPATH": str(site)})
    version, module, loss, blank_gradient = json.loads(out)
    assert Path(module).is_relative_to(site)
    assert abs(loss - UNIFORM_COST) < 1e-5
    # Every alignment visits T + U cells and takes T blanks.
    assert abs(blank_gradient - ((T + U) / V - T)) < 1e-5
    return version


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release") / "a folder"
    run(
        "bash",
        "-euc",
        snippets("docs/internals/release.md", "sh")[1].replace("dist", shlex.quote(str(folder))),
        cwd=ROOT,
    )
    return folder


def wheel_for(architecture, dist):
    (path,) = dist.glob(f"*_{architecture}.whl")
    return path


@pytest.fixture(scope="module", params=["x86_64", "aarch64"])
def wheel(request, dist):
    return wheel_for(request.param, dist)


@pytest.fixture(scope="module")
def installed(dist, tmp_path_factory):
    wheel = wheel_for(platform.machine(), dist)
    return new_environment(tmp_path_factory.mktemp("clean"), wheel, "--no-index")


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """The variables of a process that can find no program, and no GPU or OpenMP runtime."""
    folder = tmp_path_factory.mktemp("hide")
    (folder / "hide.c").write_text(HIDE_RUNTIMES)
    run("cc", "-shared", "-fPIC", "hide.c", "-o", "hide.so", cwd=folder)
    env = {"LD_AUDIT": str(folder / "hide.so"), "PATH": str(folder)}
    probe = subprocess.run([sys.executable, "-c", "import ctypes; ctypes.CDLL('libgomp.so.1')"], env=env)
    assert probe.returncode != 0
    return env


def test_contents(dist, wheel):
    assert re.fullmatch(r"gornnt-[\d.]+-py3-none-manylinux2014_(\w+)\.manylinux_2_17_\1\.whl", wheel.name)
    assert wheel.stat().st_size < 25_000_000
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        assert archive.read("gornnt/include/rnnt.h") == (ROOT / "capi/rnnt.h").read_bytes()
        notices = archive.read(next(name for name in names if name.endswith("/NOTICES")))
        assert b"purego" in notices and b"Bigelow & Holmes" in notices and b"SIL OPEN FONT LICENSE" in notices
    assert {"gornnt/librnnt.so", "gornnt/py.typed", "gpuext/py.typed"} <= set(names)
    (sdist,) = dist.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        assert not [name for name in archive.getnames() if name.endswith((".so", ".pyc"))]


def test_passes_its_own_audit_and_needs_only_libc(wheel, installed, bare):
    report = json.loads(
        run(installed / "bin/gpuext", "wheel", "audit", wheel, "--json", cwd=installed, env=bare)
    )
    assert (report["loads"], report["faults"], report["warnings"]) == (True, [], [])
    files = {Path(library["path"]).name: library for library in report["libraries"]}
    assert set(files) == {"librnnt.so", "rnnt", "gpuext"}
    assert files["gpuext"]["needed"] == []
    for name in "librnnt.so", "rnnt":
        assert {needed["name"] for needed in files[name]["needed"]} <= LIBC
        assert {"sm_90a", "compute_75", "gfx942", "gfx1100"} <= set(files[name]["gpu_targets"])


def test_passes_auditwheel(wheel):
    out = " ".join(run(tool("auditwheel/bin/auditwheel"), "show", wheel, cwd=wheel.parent).split())
    assert int(re.findall(r'consistent with the following platform tag: "manylinux_2_(\d+)', out)[0]) <= 17


def check_commands(start, wheel, folder, env):
    """`start` gives the words that start a command."""
    import numpy as np

    version = wheel.name.split("-")[1]
    for command in "rnnt", "gpuext":
        assert run(*start(command), "--version", cwd=folder, env=env).split() == [command, version]
    np.savez(
        folder / "batch.npz",
        logits=np.zeros((1, T, U + 1, V), np.float32),
        targets=np.array([[1, 2, 3]], np.int32),
        logit_lengths=np.array([T], np.int32),
        target_lengths=np.array([U], np.int32),
    )
    out = run(*start("rnnt"), "loss", "batch.npz", "--blank", "0", "--json", cwd=folder, env=env)
    assert abs(json.loads(out)["costs"][0] - UNIFORM_COST) < 1e-5


def test_commands_run_with_nothing_in_reach(dist, installed, bare):
    wheel = wheel_for(platform.machine(), dist)
    check_commands(lambda command: [installed / "bin" / command], wheel, installed, bare)


@pytest.mark.parametrize("page_bytes", [4096, 65536])
def test_the_arm_wheel_runs_under_qemu(dist, tmp_path, page_bytes):
    wheel = wheel_for("aarch64", dist)
    run("unzip", "-q", wheel, cwd=tmp_path)
    qemu = [tool("/usr/bin/qemu-aarch64"), "-L", "/usr/aarch64-linux-gnu", "-p", page_bytes]
    (scripts,) = tmp_path.glob("*.data/scripts")
    check_commands(lambda command: [*qemu, scripts / command], wheel, tmp_path, {})

    write_the_c_pages_program(tmp_path)
    zig = [tool("release/bin/python"), "-m", "ziglang", "cc", "-target", "aarch64-linux-gnu.2.17"]
    run(*zig, "main.c", "-Igornnt/include", "-Lgornnt", "-lrnnt", "-o", "main", cwd=tmp_path)
    out = run(*qemu, "-E", "LD_LIBRARY_PATH=gornnt", "main", cwd=tmp_path)
    assert out.strip() == snippets("docs/guides/c.md", "text")[0].strip()


def write_the_c_pages_program(folder):
    (program,) = (text for text in snippets("docs/guides/c.md", "c") if "int main" in text)
    (folder / "main.c").write_text(program)


def test_the_c_page_finds_the_library_in_the_wheel(installed, tmp_path):
    _, locate, build = snippets("docs/guides/c.md", "sh")
    write_the_c_pages_program(tmp_path)
    env = {"PATH": f"{installed / 'bin'}:{os.environ['PATH']}"}
    out = run("bash", "-euc", locate + build, cwd=tmp_path, env=env)
    assert out.strip() == snippets("docs/guides/c.md", "text")[0].strip()


def test_works_under_two_pytorch_releases(installed):
    versions = {
        check_under_torch(python, installed) for python in (sys.executable, tool("torch-old/bin/python"))
    }
    assert len(versions) == 2


@pytest.fixture
def clone(tmp_path):
    """A repository with the files of this checkout as they stand."""
    folder = tmp_path / "clone"
    for name in run("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    git = "git -c user.name=test -c user.email=test@example.invalid -c commit.gpgsign=false".split()
    for step in ["init", "-q"], ["add", "."], ["commit", "-q", "-m", "Copy"]:
        run(*git, *step, cwd=folder)
    return folder


def check_source_install(tmp_path, requirement, env=None):
    (tmp_path / "env").mkdir()
    environment = new_environment(tmp_path / "env", requirement, env=env)
    check_under_torch(sys.executable, environment)
    assert run(environment / "bin/gpuext", "--version", cwd=environment).startswith("gpuext ")


def test_pip_installs_from_git(clone, tmp_path):
    check_source_install(tmp_path, f"git+{clone.as_uri()}")


@pytest.mark.skipif(not os.environ.get("GORNNT_SLOW"), reason="compiles everything again: set GORNNT_SLOW=1")
def test_pip_installs_with_the_newest_go(clone, tmp_path):
    (go,) = Path(tool("go-new")).glob("lib/python3*/site-packages/go/bin/go")
    env = {name: value for name, value in os.environ.items() if name != "GOROOT"}
    check_source_install(tmp_path, str(clone), {**env, "PATH": f"{go.parent}:{env['PATH']}"})
    built_with = run(go, "version", tmp_path / "env/bin/rnnt", cwd=tmp_path, env=env).split()[-1]
    assert built_with == run(go, "env", "GOVERSION", cwd=tmp_path, env=env).strip()


def test_pip_installs_as_the_page_says(clone, tmp_path):
    environment = tmp_path / "env"
    run(sys.executable, "-m", "venv", "--without-pip", environment, cwd=tmp_path)
    env = {**os.environ, "PIP_PYTHON": str(environment / "bin/python")}
    plain, editable = (
        shlex.split(line, comments=True)
        for line in snippets("docs/internals/release.md", "sh")[0].splitlines()
    )
    run(sys.executable, "-m", *plain, cwd=clone, env=env)
    check_under_torch(sys.executable, environment)
    run(sys.executable, "-m", *editable, cwd=clone, env=env)
    (link,) = site_packages(environment).glob("*gornnt*.pth")
    assert str(clone / "python") in link.read_text().splitlines()
    check_under_torch(sys.executable, environment, clone / "python")


@pytest.mark.skipif(not os.environ.get("GORNNT_SLOW"), reason="fetches Go and zig: set GORNNT_SLOW=1")
def test_pip_installs_with_no_go_and_no_c_compiler(clone, tmp_path):
    env = {name: value for name, value in os.environ.items() if name not in ("CC", "GOROOT")}
    check_source_install(tmp_path, clone, env={**env, "PATH": str(tmp_path / "nothing")})
