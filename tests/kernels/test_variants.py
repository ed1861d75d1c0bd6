"""Each Triton variant against its operation's reference, at sizes that do not divide its tiles."""

import pytest
import torch

from imr_fast.kernels import dt, select
from imr_fast.kernels.check import Scratch, errors
from imr_fast.kernels.common import DistanceSizes
from imr_fast.kernels.eqr.ops import AttentionBuffers, ScoringSizes, Sizes
from imr_fast.kernels.registry import TILES, Choice, Gpu
from tests.helpers import DEVICE, error
from tests.kernels.catalogue import OPERATIONS, case_for, choice_for

pytest.importorskip("triton")
pytestmark = [pytest.mark.kernel, pytest.mark.usefixtures("interpreter", "nan_in_fresh_buffers")]

MIXERS = {  # positions, width, layers, heads, the two inner sizes, RoPE
    "narrow": Sizes(13, 44, 2, 0, 19, 70, False),
    "wide": Sizes(37, 136, 1, 0, 40, 130, False),
    "wide and odd": Sizes(5, 150, 2, 0, 9, 70, False),
    "long": Sizes(131, 12, 1, 0, 40, 24, False),
}
ATTENTIONS = {
    "head 16": Sizes(103, 32, 1, 2, 32, 40, True),
    "head 22": Sizes(67, 44, 2, 2, 44, 70, True),
    "three heads, no RoPE": Sizes(9, 30, 1, 3, 30, 24, False),
    "head 69": Sizes(9, 138, 1, 2, 138, 24, False),
    "wide": Sizes(7, 144, 1, 3, 144, 70, True),
}
SIZES = {
    "mixing": MIXERS,
    "swiglu": MIXERS,
    "mixing_gradient": MIXERS,
    "swiglu_gradient": MIXERS,
    "damping": {name: MIXERS[name] for name in ("narrow", "wide and odd")},
    "attention": ATTENTIONS,
    "post_attention": ATTENTIONS,
    "attention_gradient": {name: ATTENTIONS[name] for name in ("head 22", "head 69")},
    "dt_loop": {"two blocks": dt.Sizes(6, (17, 19))},
    "scoring": {"odd": ScoringSizes(37, 44, 11), "many classes": ScoringSizes(5, 16, 64)},
    "distances": {"two blocks": DistanceSizes(23, 101)},
}
DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def variants_of(name):
    return [v for v in OPERATIONS[name].variants if v.backend == "triton"]


def check(case, choice, batch=2):
    """The first-use check's own comparison, with none of its slack in 16 bits."""
    with torch.no_grad():
        reference, trial = case.operation.reference, case.operation.trial
        truth = trial(reference, Scratch(case, torch.float64)).results()
        plain = errors(trial(reference, Scratch(case, case.dtype)).results(), truth)
        ours = errors(trial(choice, Scratch(case, case.dtype, batch // 2)).results(), truth)
    floor = 0 if case.half else 3e-6
    assert all(a <= max(2 * b, floor) for a, b in zip(ours, plain, strict=True)), (ours, plain)


@pytest.mark.parametrize(
    ("operation", "variant", "sizes", "dtype"),
    [
        pytest.param(name, variant.name, sizes, dtype, id=f"{name}={variant.name}-{label}-{dtype}")
        for name in SIZES
        for variant in variants_of(name)
        for label, sizes in SIZES[name].items()
        for dtype in DTYPES
        if variant.takes(case_for(name, sizes, dtype))
    ],
)
def test_values(operation, variant, sizes, dtype):
    """Attention's trial includes scores whose exponentials overflow."""
    case = case_for(operation, sizes, dtype)
    check(case, choice_for(case, variant))


@pytest.mark.skipif(DEVICE == "cuda", reason="needs a stand-in for the GPU")
@pytest.mark.parametrize("operation", ["mixing", "swiglu", "post_attention"])
def test_split_is_declined_in_16_bits_on_a_t4(operation):
    """Its tiles need 80 KB of shared memory, and that card has 64."""

    def offered(dtype, capability):
        case = case_for(operation, ATTENTIONS["wide"], dtype, gpu=Gpu("stand-in", capability))
        return "split" in [choice.variant.name for choice in select.candidates("eqr", case, "auto")]

    assert not offered(torch.float16, 75)
    assert offered(torch.float16, 80) and offered(torch.float32, 75)


def first_case(name, variant):
    cases = [case_for(name, sizes, torch.bfloat16) for sizes in SIZES[name].values()]
    return next(case for case in cases if variant.takes(case))


@pytest.mark.parametrize(
    ("operation", "variant"), [(name, v.name) for name in SIZES for v in variants_of(name)]
)
def test_a_nan_comes_through_and_stays_in_its_example(operation, variant):
    case = first_case(operation, OPERATIONS[operation].variant(variant))
    with torch.no_grad():
        scratch = Scratch(case, case.dtype, poisoned=True)
        poisoned, clean = case.operation.trial(choice_for(case, variant), scratch).results()[0]
    assert poisoned.isnan().any() and clean.isfinite().all()


@pytest.mark.skipif(DEVICE == "cuda", reason="other cards' tiles need not fit this one")
@pytest.mark.parametrize(
    ("operation", "variant", "tiles"),
    [
        pytest.param(name, variant, tiles, id=f"{name}={variant}-{'.'.join(map(str, tiles))}")
        for table, rows in TILES.items()
        for name, variant in [table.split("=")]
        if OPERATIONS[name].variant(variant).backend == "triton"
        for tiles in dict.fromkeys(row.tiles for row in rows)
    ],
)
def test_every_row_of_the_tables(operation, variant, tiles):
    variant = OPERATIONS[operation].variant(variant)
    check(first_case(operation, variant), Choice(variant, tiles))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("variant", ["unshifted", "online"])
@pytest.mark.parametrize("key", [3, 70, 100], ids=["first keys", "soft keys", "last keys"])
@pytest.mark.parametrize("trouble", ["huge score", "all far below", "NaN"])
def test_attention_with_one_extreme_key(variant, dtype, key, trouble):
    heads = AttentionBuffers(torch.zeros(1, 103, 16, dtype=dtype, device=DEVICE), 1)
    q, k, v = heads.qkv.normal_()[0, :, 0]
    q[:, 0] = 8
    if trouble == "all far below":
        k[:, 0], k[key, 0] = -40, -39.5
    else:
        k[key, 0] = 40 if trouble == "huge score" else torch.nan
    choice_for(case_for("attention", None, dtype), variant).build(heads)()
    truth = (q.double() @ k.double().T * torch.tensor(2.0).double().log()).softmax(1) @ v.double()
    if trouble == "NaN":
        assert heads.outputs.isnan().all()
    else:
        assert error(heads.outputs[0, :, 0], truth) <= 2 * error(truth.to(dtype), truth) + 1e-6


@pytest.mark.gpu
@pytest.mark.parametrize("size", ["few", "some", "many"])
@pytest.mark.parametrize(
    ("operation", "variant"), [(name, v.name) for name in SIZES for v in variants_of(name)]
)
def test_the_papers_sizes(operation, variant, size):
    papers = [Sizes(97, 512, 2, 0, 512, 1536, False), Sizes(916, 128, 1, 8, 128, 512, True)]
    if operation.startswith(("mixing", "dt")):
        papers = papers[:1] if "mixing" in operation else [dt.Sizes(128)]
    elif operation.startswith(("attention", "post_attention")):
        papers = [papers[1], papers[1]._replace(width=512, inner=1536)]
    papers = {
        "scoring": [ScoringSizes(97, 512, 11)],
        "distances": [DistanceSizes(576, 128)],
    }.get(operation, papers)
    cases = [case_for(operation, sizes, torch.bfloat16, size) for sizes in papers]
    for case in filter(OPERATIONS[operation].variant(variant).takes, cases):
        check(case, choice_for(case, variant), max(2, case.typical_batch))
