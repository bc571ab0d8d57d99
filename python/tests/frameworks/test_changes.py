"""A patched model equals the stock one, whatever its user has done to it, and is as fast as that allows.

RNNT_CHANGES_SEEDS sets the number of random compositions for each model.
"""

import os
import random
import warnings

import pytest
import torch
from changes import FUSED, STORED, SUBJECTS, TILED, changed, fastest_route
from compare import assert_same_gradients, step


def check(name, changes, patch_after, routes):
    stock, patched = changed(name, changes), changed(name, changes, patch_after)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for seed in range(2):  # the second step shows what the first has left behind
            want, got = (step(subject.model, subject.loss, seed) for subject in (stock, patched))
            torch.testing.assert_close(got[0], want[0], rtol=1e-5, atol=0)
            assert_same_gradients(got[1], want[1])
    torch.testing.assert_close(patched.model.state_dict(), stock.model.state_dict())

    said = [str(w.message) for w in caught if "cannot be fused" in str(w.message)]
    tiled, stored = (sum(words in message for message in said) for words in ("on tiles", "all the logits"))
    route = fastest_route(name, changes)
    assert stored == (route == STORED) and tiled <= 1, said
    if route != STORED:
        assert routes == {{FUSED: "fused", TILED: "tiled"}[route]} and tiled == (route == TILED)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        pytest.param(name, change, id=f"{name}-{change.__name__}")
        for name in ("RNN-T", "NeMo", "ESPnet transducer")
        for change in SUBJECTS[name].func.changes
    ],
)
def test_each_change(name, change, routes):
    check(name, [change], 1, routes)


@pytest.mark.parametrize("seed", range(int(os.environ.get("RNNT_CHANGES_SEEDS", 12))))
@pytest.mark.parametrize("name", SUBJECTS)
def test_random_compositions(name, seed, routes):
    draw, known = random.Random(f"{name} {seed}"), SUBJECTS[name].func.changes
    # Most changes need the logits, so a limit on the route keeps the faster ones from being rare.
    slowest = draw.choice([FUSED, TILED, STORED, STORED])
    changes = draw.sample([change for change in known if known[change] <= slowest], draw.randint(2, 4))
    patch_after = draw.randint(0, len(changes))
    print([change.__name__ for change in changes], "patched after", patch_after)
    check(name, changes, patch_after, routes)
