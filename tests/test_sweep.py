"""The tile sweep, on a stand-in card whose times are a known function of the tiles."""

import copy
import math
import shutil
from pathlib import Path

import pytest
import torch

from benchmarks import sweep
from imr_fast.kernels import autotune, check, registry, select
from imr_fast.kernels.registry import TileRow, Tiles
from tests.kernels.catalogue import H100

pytestmark = pytest.mark.filterwarnings("ignore::imr_fast.kernels.FallbackWarning")


@pytest.fixture
def card(monkeypatch):
    monkeypatch.setattr(registry, "gpu_of", lambda _: H100)
    monkeypatch.setattr(select, "obstacle", lambda *_: None)
    monkeypatch.setattr("imr_fast.kernels.dt.hopper.require", lambda _: None)


def test_first_choices_are_swept_first(card):
    found = [
        (s.case.operation.name, s.best.variant.name) for s in sweep.searches(torch.device("cpu"))
    ]
    assert found.index(("dt_loop", "wgmma")) < found.index(("post_attention", "split"))
    assert set(found) == {tuple(name.split("=")) for name in registry.TILES}


def test_it_finds_the_fastest_right_tiles_and_writes_them(card, monkeypatch):
    monkeypatch.setattr(registry, "TILES", copy.deepcopy(registry.TILES))
    monkeypatch.setattr(registry, "TILES_FILE", Path("tiles.json"))
    monkeypatch.setattr(autotune, "RAN_ON_FILE", Path(shutil.copy(autotune.RAN_ON_FILE, ".")))
    ideal = Tiles(lines=256, step=16, warps=8, stages=4)

    def judge(case, choice, batch, seconds):
        return check.CheckResult(problem="gives wrong results" if choice.tiles.step == 16 else None)

    def measure(case, choices, batch):
        def cost(tiles):
            return 1 + sum(abs(math.log2(a / b)) for a, b in zip(tiles, ideal, strict=True) if b)

        return {choice: [cost(choice.tiles) ** 3] * autotune.ROUNDS for choice in choices}

    monkeypatch.setattr(check, "check_in_child", judge)
    monkeypatch.setattr(autotune, "measure", measure)
    many = sweep.searches(torch.device("cpu"), ["attention=online"])[0]
    sweep.sweep([many], 60)

    best = ideal._replace(step=32)
    stored = registry.read_tiles(registry.TILES_FILE)
    assert stored == registry.TILES
    assert stored["attention=online"][-1] == TileRow(90, 16, "many", best, H100.name)
    assert many.case.operation.tiles(many.best.variant, many.case) == best
    assert not autotune.needs_child(many.case, many.best)
