"""Choosing a backend."""

import sys

import pytest
import torch

from imr_fast.core.noise import Noise
from imr_fast.errors import BackendError
from imr_fast.kernels import FallbackWarning, native, registry
from imr_fast.kernels.eqr.loops import ReferenceLoop
from imr_fast.kernels.registry import KernelPlan
from tests.helpers import batch_for, error, lively_dt, python, small_eqr
from tests.kernels.catalogue import OPERATIONS


def test_a_named_backend_says_why_it_cannot_run(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    model = small_eqr()
    with pytest.raises(BackendError, match="Triton"):
        model(batch_for(model), backend="triton")
    with pytest.raises(BackendError, match=r"float32, not torch\.float64"):
        model.double()(batch_for(model), backend="native")


def test_auto_warns_once_and_names_the_checkout(monkeypatch):
    native.extension.cache_clear()
    monkeypatch.setitem(sys.modules, "imr_fast._native", None)
    model = lively_dt(4)
    with pytest.warns(FallbackWarning, match="pip install -e") as caught:
        used = [model(batch_for(model), depth=1).backend for _ in range(2)]
    assert used == ["reference"] * 2 and len(caught) == 1


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ("native dt_loop=fastest", "no variant 'fastest'"),
        ("native dt_loop=winograd/x", "cannot be read"),
        ("native dt_loop=wgmma/128", "cannot run here"),
    ],
)
def test_a_stored_plan_that_does_not_fit_is_refused(stored, message):
    model = lively_dt(4)
    with pytest.raises(BackendError, match=message):
        model(batch_for(model), depth=1, backend=KernelPlan.parse(stored))


@pytest.mark.parametrize(
    "text", ["reference", "native dt_loop=wgmma/256.0.0.0.0.0.0.0 dt_step=mma"]
)
def test_a_plan_keeps_its_stored_form(text):
    assert str(KernelPlan.parse(text)) == text
    assert KernelPlan.parse(text).is_fused == (text != "reference")


def test_the_tiles_file_is_as_a_sweep_would_write_it(tmp_path):
    registry.write_tiles(registry.TILES, tmp_path / "tiles.json")
    assert (tmp_path / "tiles.json").read_text() == registry.TILES_FILE.read_text()
    tuned = {"a=b": [registry.TileRow(90, 16, "few", registry.Tiles(lines=8), 'A "card"')]}
    registry.write_tiles(tuned, tmp_path / "tiles.json")
    assert registry.read_tiles(tmp_path / "tiles.json") == tuned


def test_every_tile_table_belongs_to_a_variant():
    pytest.importorskip("triton")
    names = {f"{name}={v.name}" for name, op in OPERATIONS.items() for v in op.variants}
    assert registry.TILES.keys() <= names


def test_the_cpu_path_needs_no_triton():
    script = """if True:
        import sys, torch, imr_fast
        model = imr_fast.EqR(cells=4, width=8, layers=1, prefix=0)
        model(torch.ones(1, 4).long(), depth=2, grad_steps=1).mean_logits.sum().backward()
        imr_fast.DeepThinking(4)(torch.ones(1, 3, 4, 4), depth=1)
        print("imr_fast.kernels.triton_utils" in sys.modules)
    """
    assert python("-c", script).strip() == "False"


@pytest.mark.parametrize("mixing", ["mixer", "attention"])
def test_the_kernels_reference_is_the_models_own_update(mixing):
    model = small_eqr(mixing, layers=2)
    with torch.no_grad():
        dynamics = model.bind(batch_for(model), Noise(0.25, seeds=torch.arange(3)), "reference")
        start = dynamics.start(None)
        loops = dynamics.loop(start), ReferenceLoop(dynamics.network, start)
        for loop in loops:
            loop.advance(2)
    assert torch.equal(loops[0].total, loops[1].total)


def test_doctor(command):
    printed = command("doctor", "--device", "cpu", "--batch", 1)
    assert torch.__version__.split("+")[0] in printed
    assert printed.count("reference") == 12 and printed.count("chosen") == 6


@pytest.mark.gpu
@pytest.mark.parametrize("build", [small_eqr, lambda: lively_dt(32)])
def test_a_callers_cuda_graph_can_capture_a_rollout(build):
    model = build().compute_in(torch.bfloat16).cuda()
    x = batch_for(model).cuda()
    options = {"depth": 5, "backend": "triton" if build is small_eqr else "native"}
    options["seeds"] = torch.arange(3, device="cuda")
    model(x, **options)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = model(x, **options)
    x.copy_(batch_for(model))
    graph.replay()
    assert error(out.mean_logits, model(x, **options).mean_logits) < 1e-6
