"""The device and the process group of a run."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

import imr_fast
from tests.helpers import flags
from tests.training.runs import TINY, assert_same_run


class Touched(Exception):
    """A tensor was made on a card, which gives the process a context there."""


@pytest.mark.parametrize("device", ["auto", "cuda", "cuda:0"])
@pytest.mark.parametrize("job", [["train"], ["finetune", "sudoku-small", "--seeds", "0", "1"]])
def test_a_process_touches_only_its_own_card(monkeypatch, command, device, job):
    def zeros(*_, device):
        raise Touched(str(device))

    for name, value in {"LOCAL_RANK": 1, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", mock.Mock())
    monkeypatch.setattr(torch, "zeros", zeros)
    with pytest.raises(Touched, match="cuda:1"):
        command(*job, *flags({"device": device}))


@pytest.mark.parametrize("graphed", ["cpu"], indirect=True)
def test_a_group_of_one_process_adds_up_between_its_graphs(graphed, monkeypatch):
    settings = TINY | {"steps": 6, "backend": "reference"}
    imr_fast.run_training(settings, out="alone", cuda_graph=False)
    all_reduce = mock.Mock(wraps=dist.all_reduce)
    monkeypatch.setattr(dist, "all_reduce", all_reduce)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        imr_fast.run_training(settings, out="group")
    finally:
        dist.destroy_process_group()
    assert all_reduce.call_count >= 2 * 6 and graphed.captures == 4
    assert_same_run("group", "alone")
