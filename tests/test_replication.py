import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.helpers import ROOT, python

COMMAND = [ROOT / "examples" / "replicate.py", "--out", "out", "--scale", "0.001"]


@pytest.mark.slow
def test_the_replication_goes_on_after_an_interruption():
    with subprocess.Popen([sys.executable, *COMMAND], stderr=subprocess.PIPE, text=True) as first:
        while first.poll() is None and not any(Path("out").glob("*/last.safetensors")):
            time.sleep(0.05)
        first.send_signal(signal.SIGTERM)
        assert "The same command goes on" in first.stderr.read()
    python(*COMMAND)

    for part, seeds in (
        ("sudoku-L36", "trained on late-mean last: 3"),
        ("mixer-L6", "trained on mean mean: 3"),
        ("sudoku-heads", "tuned mean: 3"),
        ("maze", "ImR, prefix: 1"),
        ("dt", "tuned mean: 3"),
    ):
        assert seeds in Path(f"out/{part}-results/comparison.md").read_text()
    # Three rates for each readout, and two more seeds. A rate that lost never sees the test set.
    for readout in ("last", "mean"):
        runs = list(Path("out").glob(f"sudoku-{readout}-L6-*[0-9]"))
        reports = [path for run in runs for path in run.glob("eval/report.json")]
        assert len(runs) == 5
        assert sorted(json.loads(path.read_text())["seed"] for path in reports) == [0, 1, 2]
        assert all(f"readout: {readout}" in (run / "settings.yaml").read_text() for run in runs)
