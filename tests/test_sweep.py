"""The tile sweep, on a stand-in card whose times are a known function of the tiles."""

import copy
import math

import pytest
import torch

from benchmarks import sweep
from imr_fast.kernels import backends, cards
from imr_fast.kernels.check import child, timing
from imr_fast.kernels.check.values import Verdict
from imr_fast.kernels.variants import Row, Tiles
from tests.kernels.catalogue import H100, OPERATIONS

pytestmark = pytest.mark.filterwarnings("ignore::imr_fast.kernels.backends.FallbackWarning")


@pytest.fixture
def card(monkeypatch):
    monkeypatch.setattr(cards, "card_of", lambda _: H100)
    monkeypatch.setattr(backends, "obstacle", lambda *_: None)
    monkeypatch.setattr("imr_fast.kernels.dt.hopper.require", lambda _: None)


def test_the_tables_are_as_the_sweep_would_write_them():
    written = sweep.sources()
    assert len(written) >= 6 and all(path.read_text() == text for path, text in written.items())


def test_first_choices_are_swept_first(card):
    found = [
        (s.case.operation.name, s.best.variant.name) for s in sweep.searches(torch.device("cpu"))
    ]
    assert found.index(("dt_loop", "wgmma")) < found.index(("between", "split"))
    assert set(found) == {(name, v) for name, op in OPERATIONS.items() for v in op.tables}


def test_it_finds_the_fastest_right_tiles_and_writes_them(card, monkeypatch):
    table = OPERATIONS["attention"].tables
    monkeypatch.setitem(table, "online", copy.copy(table["online"]))
    ideal = Tiles(lines=256, step=16, warps=8, stages=4)

    def judge(case, choice, batch, seconds):
        return Verdict(problem="gives wrong results" if choice.tiles.step == 16 else None)

    def measure(case, choices, batch):
        def cost(tiles):
            return 1 + sum(abs(math.log2(a / b)) for a, b in zip(tiles, ideal, strict=True) if b)

        return {choice: [cost(choice.tiles) ** 3] * timing.ROUNDS for choice in choices}

    monkeypatch.setattr(child, "judge", judge)
    monkeypatch.setattr(timing, "measure", measure)
    saved = {}
    many = sweep.searches(torch.device("cpu"), ["attention=online"])[0]
    sweep.sweep([many], 60, lambda: saved.update(sweep.sources()))

    module = {}
    exec(next(text for path, text in saved.items() if path.parent.name == "attention"), module)
    best = ideal._replace(step=32)
    assert module["ATTENTION"] == table and table["online"][-1] == Row(
        90, 16, "many", best, H100.name
    )
    assert many.case.operation.tiles(many.best.variant, many.case) == best
