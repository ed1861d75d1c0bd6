import pytest
import torch

from imr_fast.core.noise import philox
from imr_fast.kernels.common import normal, truncate
from tests.helpers import DEVICE, small_eqr


def test_philox_gives_random123s_known_answer():
    words = philox([torch.tensor(0)] * 4, torch.tensor(0))
    assert [int(word) for word in words] == [0x5F6FB709, 0x0D893F64, 0x4F121F81, 0x4F730A48]


def test_the_starting_distribution():
    draws = truncate(normal(torch.arange(4), 0, 500, 500, "reference"))
    assert abs(draws.mean()) < 0.004 and abs(draws.std() - 1) < 0.003
    assert 2.27 < draws.abs().max() < 2.2738


@pytest.mark.parametrize(
    "backend", ["reference", "native", pytest.param("triton", marks=pytest.mark.kernel)]
)
def test_noise_is_standard_and_independent_across_examples_updates_and_steps(backend):
    """With no damping an update adds only its noise. With J = 1 each state gets one draw a step."""
    device = DEVICE if backend == "triton" else "cpu"
    model = small_eqr(cells=62, width=128, damping=0.0, low_updates=1).to(device)
    x, zeros = (
        torch.ones(2, 62, dtype=torch.long, device=device),
        torch.zeros(2, 64, 128, device=device),
    )
    options = {"state": (zeros, zeros), "noise": 0.5, "seeds": torch.arange(2), "backend": backend}
    one, two = (torch.stack(model(x, depth=depth, **options).state) for depth in (1, 2))
    draws = (torch.stack([one, two - one]) / 0.5).flatten(0, 2)  # step, update, example
    draws = (
        torch.cat([draws, draws[:1].roll(1, 1), draws[:1].roll(1, 2), draws[:1].roll(4, 2)])
        .flatten(1)
        .cpu()
    )
    limit = 4.5 / draws.shape[1] ** 0.5  # standard errors
    assert draws.mean(1).abs().max() < limit and (draws.var(1) - 1).abs().max() < limit * 2**0.5
    assert (draws**4).mean() == pytest.approx(3, abs=0.15)
    assert (torch.corrcoef(draws) - torch.eye(len(draws))).abs().max() < limit


@pytest.mark.kernel
def test_the_fast_noise_makes_the_same_draws():
    damping = pytest.importorskip("imr_fast.kernels.eqr.damping")
    seeds, zeros = torch.arange(3, device=DEVICE) << 40, torch.zeros(3, 70, 150, device=DEVICE)
    fast = damping.damp(zeros, zeros, seeds, 9, 0.5, 1.0, approximate=True)
    # A GPU's logarithm is off by up to 2**-22 near 1, and so a radius near 0 by the root of that.
    limit = 2**-10 if DEVICE == "cuda" else 1e-5
    assert (fast - normal(seeds, 9, 70, 150, "reference")).abs().max() < limit
