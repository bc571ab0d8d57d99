"""The manual's snippets and links. Go's tests run the pages on Go, C, the command and gpuext."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from batches import ROOT, snippets
from test_training import ENVIRONMENT, outputs, write_corpus

PAGES = ["README.md", *sorted(str(p.relative_to(ROOT)) for p in (ROOT / "docs").rglob("*.md"))]


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/guides/pytorch.md",
        "docs/reference/variants.md",
        "docs/guides/joiner.md",
        "docs/internals/bounds.md",
        "docs/reference/layouts.md",
        "docs/frameworks/k2.md",
    ],
)
def test_python(page):
    blocks, names = snippets(page, "python"), {}
    assert blocks
    for block in blocks:
        if "transformers" not in block and "espnet2" not in block:  # the tests in frameworks/ run those
            exec(block, names)
    assert names.get("loss", names.get("fused")).isfinite()


def command(page, start):
    """The first line of the page's shell blocks that starts so, without its comment."""
    line = next(
        line for block in snippets(page, "sh") for line in block.splitlines() if line.startswith(start)
    )
    return line.split("#")[0]


def shell(line, folder):
    env = {**ENVIRONMENT, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(line, shell=True, cwd=folder, env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_readmes_commands():
    assert "1.2171" in shell("CGO_ENABLED=0 " + command("README.md", "go run"), ROOT)
    # test_release.py runs this one.
    assert (
        command("README.md", "pip install . ").strip()
        == command("docs/internals/release.md", "pip install . ").strip()
    )
    script, tier = command("README.md", "scripts").split()
    assert f"\n{tier}_go() " in (ROOT / script).read_text()


@pytest.mark.parametrize(
    ("page", "start", "smaller", "rows"),
    [
        ("cpu", "python", "--only 'libri float32'", ["| floor |", "| gornnt |", "| unfused, torchaudio |"]),
        ("cpu", "rnnt", "--workloads libri --batch 2", ["x floor", "libri"]),
    ],
)
def test_benchmarks(tmp_path, page, start, smaller, rows):
    (tmp_path / "bench").symlink_to(ROOT / "bench")
    (tmp_path / "shapes.csv").write_text("frames,labels\n20,5\n12,3\n")
    shell(f"go build -o '{tmp_path}' ./cmd/rnnt", ROOT)
    output = shell(f'PATH="$PWD:$PATH" {command(f"docs/reference/{page}.md", start)} {smaller}', tmp_path)
    assert [row for row in rows if row not in output] == []


@pytest.mark.parametrize("start", ["python", "torchrun"])
def test_training(tmp_path, start):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    write_corpus(tmp_path / "an4")
    line = command("docs/guides/training.md", start).replace(
        "--standalone", "--standalone --local-addr 127.0.0.1"
    )
    assert shell(f"{line} --steps 10", tmp_path).count("word error rate") == 1
    losses = outputs(tmp_path / "an4-out")["losses"]
    assert len(losses) == 10 and losses[-1] < losses[0] / 2


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)# ]*)#?([^) ]*)\)", (ROOT / page).read_text()):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], anchor


def test_the_index_lists_every_page():
    index = (ROOT / "docs/README.md").read_text()
    pages = [page.removeprefix("docs/") for page in PAGES if not page.endswith("README.md")]
    assert [page for page in pages if f"]({page})" not in index] == []
