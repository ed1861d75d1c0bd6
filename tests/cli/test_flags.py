"""What all commands share: their help, their precision, and their choice of a device."""

import argparse
import dataclasses
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import tyro

import imr_fast
from imr_fast import cli
from imr_fast.core.model import provenance_of, set_provenance
from imr_fast.kernels import registry
from imr_fast.reports import plots
from tests import outside
from tests.helpers import DT32, small_eqr

MAZE = "#####\n#S G#\n#####"


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(plots, "accuracy_plots", lambda _: {})


@pytest.mark.parametrize("name", cli.COMMANDS)
def test_every_command_has_help(command, name):
    assert f"imr-fast {name}" in command(*name.split(), "--help")
    assert name in command("--help")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", [n for n, each in cli.COMMANDS.items() if not each.parses_itself])
def test_every_flag_has_a_sentence_of_help(name):
    parser = tyro.extras.get_parser(cli.COMMANDS[name].function)
    for action in parser._actions:
        if action.dest != "help" and action.help != argparse.SUPPRESS:
            assert "." in action.help.partition("(default")[0], action.dest


@pytest.mark.parametrize(
    ("capability", "trained_in", "expected"),
    [
        (90, None, torch.float16),
        (90, "float32", torch.float16),
        (90, "bfloat16", torch.bfloat16),
        (75, "bfloat16", torch.float16),
        (None, "bfloat16", torch.float32),
    ],
)
def test_auto_takes_bfloat16_only_for_a_model_that_was_trained_in_it(
    command, monkeypatch, capability, trained_in, expected
):
    model = small_eqr("attention", cells=None)
    set_provenance(model, dataclasses.replace(provenance_of(model), dtype=trained_in))
    imr_fast.save(model, "model")
    gpu = capability and registry.Gpu("stand-in", capability)
    monkeypatch.setattr(registry, "gpu_of", lambda _: gpu)
    bind, dtypes = imr_fast.EqR.bind, set()

    def spy(self, x, noise, backend):
        dtypes.add(self.dtype)
        return bind(self, x, noise, "reference")

    monkeypatch.setattr(imr_fast.EqR, "bind", spy)
    common = "--depth", 1, "--device", "cpu"
    data = "--data", "sudoku:size=4", "--limit", 1
    command("evaluate", "model", *data, *common, "--no-pictures")
    command("predict", "model", *data, *common, "--out", "y.npy")
    command("solve", "model", MAZE, *common)
    assert dtypes == {expected}


def test_evaluate_under_torchrun_touches_only_its_own_card(command, monkeypatch):
    launch = {"LOCAL_RANK": "1", "RANK": "1", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    for name, value in launch.items():
        monkeypatch.setenv(name, value)
    touched = []

    def zeros(*_, device):
        touched.append(str(device))
        raise RuntimeError("this stand-in goes no further")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: touched.append(str(device)))
    monkeypatch.setattr(torch, "zeros", zeros)
    command("evaluate", "sudoku-small", "--data", "sudoku", "--device", "cuda", status=2)
    assert set(touched) == {"cuda:1"}


@pytest.mark.parametrize("name", ["evaluate", "predict"])
def test_an_own_step_runs_on_graphs_only_if_asked(command, graphed, name):
    imr_fast.save(outside.module(), "model")
    x, y = outside.running_maxima(3)
    np.savez("data.npz", x=x, y=y)
    flags = "--model", "tests.outside:module", "--data", "data.npz", "--depth", 150
    flags += "--device", graphed.device, *(["--no-pictures"] if name == "evaluate" else [])
    command(name, "model", *flags, "--out", "plain.npy")
    assert graphed.replays == 0
    command(name, "model", *flags, "--out", "graphed.npy", "--cuda-graph")
    assert graphed.replays > 0


def test_the_terminal_and_the_page_say_what_was_assumed_and_trained_on(command):
    flags = "--data", "ood-mazes:9", "--limit", 2, "--depth", 4, "--no-pictures", "--out"
    for model, said in ((DT32, "GroupNorm"), ("dt-maze-small", "trained on the mean")):
        printed = command("evaluate", model, *flags, "out", "--overwrite")
        difference = json.loads(Path("out/report.json").read_text())["mean_minus_last"]
        interval = f"{100 * difference['low']:+.1f} to {100 * difference['high']:+.1f}"
        for shown in (printed, Path("out/report.html").read_text(encoding="utf-8")):
            assert said in shown and interval in shown
