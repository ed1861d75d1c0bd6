"""The check at first use, with the CPU standing in for an H100."""

import io
import json
import math
import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

import imr_fast
from imr_fast import startup
from imr_fast.cli import doctor
from imr_fast.errors import BackendError
from imr_fast.kernels import FallbackWarning, autotune, check, dt, registry, select
from imr_fast.reports import plots
from imr_fast.tasks.mazes import io as maze_io
from imr_fast.tasks.mazes.task import lattice_maze
from tests.helpers import TINY, batch_for, flags, lively_dt, small_eqr
from tests.kernels import planted
from tests.kernels.catalogue import H100
from tests.kernels.planted import AlsoRight, Right, plant

REAL_RUN = subprocess.run
REAL_MEASURE = autotune.measure
LOCKED = "CUDA error: CUDA-capable device(s) is/are busy or unavailable"
FULL = "CUDA error: out of memory"


@pytest.fixture(autouse=True)
def card(monkeypatch):
    monkeypatch.setattr(registry, "gpu_of", lambda _: H100)
    monkeypatch.setattr(select, "obstacle", lambda *_: None)
    for size, rows in {"few": 1, "some": 1, "many": 2_500}.items():
        monkeypatch.setitem(registry.TYPICAL_ROWS, size, rows)


class Interrupted(BaseException):
    pass


class Children:
    """Stands in for child processes, one at a time. They all meet `trouble`, if there is any."""

    def __init__(self):
        self.started = 0
        self.trouble = None

    def run(self, command, *, input=None, cwd=None, timeout=None, **options):
        if "child_main" not in str(command):
            return REAL_RUN(command, input=input, cwd=cwd, timeout=timeout, **options)
        self.started += 1
        if self.trouble == "interrupted":
            raise Interrupted
        if self.trouble == "slow":
            raise subprocess.TimeoutExpired(command, timeout)
        if self.trouble == "killed":
            return subprocess.CompletedProcess(command, -9, b"", b"")
        if self.trouble:
            result = {"problem": f"failed (AcceleratorError: {self.trouble})"}
            Path(cwd, "result.json").write_text(json.dumps(result))
        else:
            with pytest.MonkeyPatch.context() as patch:
                patch.chdir(cwd)
                patch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(input)))
                check.child_main()
        return subprocess.CompletedProcess(command, 0, b"", b"")


@pytest.fixture(autouse=True)
def children(monkeypatch):
    found = Children()
    monkeypatch.setattr(subprocess, "run", found.run)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0}, raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 1)
    monkeypatch.setattr(autotune, "PATIENCE", 1000)
    return found


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """Each variant's rounds, by its name; all others take 10 s. It counts the timings."""

    class Clock(dict):
        timings = 0

    rounds = Clock(reference=[100.0] * autotune.ROUNDS)

    def measure(case, choices, batch):
        rounds.timings += 1
        return {c: rounds.get(c.variant.name, [10.0] * autotune.ROUNDS) for c in choices}

    monkeypatch.setattr(autotune, "measure", measure)
    return rounds


@pytest.fixture
def judged(monkeypatch):
    """The variants whose values were checked."""
    names, judge = [], check.check_here

    def recording(case, choice, batch):
        names.append(choice.variant.name)
        return judge(case, choice, batch)

    monkeypatch.setattr(check, "check_here", recording)
    return names


@pytest.fixture
def chosen(new_process):
    """Returns the name of the variant that a new process would take."""

    def choose(batch=3, backend="auto", gradient=False):
        new_process()
        with torch.set_grad_enabled(gradient):
            plan = select.choose("dt", backend, torch.ones(batch, 3, 5, 5), (4,))
        return plan.entries[-1].variant if plan.entries else plan.backend

    return choose


@pytest.fixture
def rollout(new_process):
    """Runs a large job in a new process, checks its answer, and returns its backend."""
    model = lively_dt(4)
    x = batch_for(model)

    def run():
        new_process()
        with torch.no_grad(), startup.job(examples=10**6, depth=5_000):
            out = model(x, depth=3)
            assert torch.equal(out.mean_logits, model(x, depth=3, backend="reference").mean_logits)
        return out.backend

    return run


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        (planted.Wrong, "wrong results"),
        (planted.WrongInLargeBatches, "wrong results"),
        (planted.WrongGradient, "dt_step=WrongGradient gives wrong results"),
        (planted.HidesNan, "hides a NaN"),
        (planted.Failing, "out of shared memory"),
    ],
)
def test_a_bad_variant_gives_way_to_the_next(chosen, monkeypatch, kind, reason):
    plant(monkeypatch, kind, Right)
    with pytest.warns(FallbackWarning, match=reason):
        assert chosen(gradient=True) == "Right"


def test_a_wrong_a_crashing_and_a_hanging_variant_cost_one_warning(monkeypatch):
    plant(monkeypatch, planted.Wrong, planted.Crashing, planted.Hanging, Right)
    monkeypatch.setattr(subprocess, "run", REAL_RUN)
    monkeypatch.setattr(check, "children_at_once", lambda _: 2)
    judge = check.check_in_child

    def impatient(case, choice, batch):
        return judge(case, choice, batch, 15 if choice.variant.name == "Hanging" else 300)

    monkeypatch.setattr(check, "check_in_child", impatient)
    model = lively_dt(4)
    x = batch_for(model)
    with (
        torch.no_grad(),
        startup.job(examples=10**6, depth=5_000),
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        outs = [model(x, depth=3) for _ in range(2)]
        truth = model(x, depth=3, backend="reference").mean_logits
    assert all(out.backend == "native" and torch.equal(out.mean_logits, truth) for out in outs)
    (message,) = [str(warning.message) for warning in caught]
    for cause in ("Wrong gives wrong results", "Crashing crashed", "Hanging did not finish"):
        assert cause in message


def test_a_named_backend_with_no_right_variant_raises(chosen, monkeypatch):
    plant(monkeypatch, planted.Wrong, planted.HidesNan)
    with pytest.raises(BackendError, match=r"wrong results.*hides a NaN"):
        chosen(backend="native")


def test_the_tiles_that_will_run_are_checked(chosen, monkeypatch):
    plant(monkeypatch, Right, AlsoRight, rows=planted.WRONG_WHEN_FEW)
    with warnings.catch_warnings(action="error"):
        assert chosen(batch=100) == "Right"
    with pytest.warns(FallbackWarning, match="wrong results"):
        assert chosen(batch=3) == "AlsoRight"


def test_a_clear_winner_is_cached(chosen, monkeypatch, clock, judged, caplog):
    plant(monkeypatch, Right, AlsoRight)
    clock["AlsoRight"] = [5.0] * autotune.ROUNDS
    with warnings.catch_warnings(action="error"):
        assert chosen(3) == "AlsoRight" and "checking kernels" in caplog.text
    judged.clear()
    caplog.clear()
    assert chosen(4) == "AlsoRight" and clock.timings == 1 and not caplog.text
    assert chosen(100) == "AlsoRight" and clock.timings == 2 and not judged


def test_a_faster_library_wins_without_a_warning(chosen, monkeypatch, clock):
    plant(monkeypatch, Right)
    clock["reference"] = [1.0] * autotune.ROUNDS
    with warnings.catch_warnings(action="error"):
        assert chosen() == "reference"


@pytest.mark.parametrize(
    "rounds",
    [[9.8] * 7, [2, 9, 3, 8, 2, 7, 2]],
    ids=["close", "noisy"],
)
def test_a_doubtful_timing_keeps_the_order_and_is_not_cached(
    chosen, monkeypatch, clock, judged, rounds
):
    plant(monkeypatch, Right, AlsoRight)
    clock["AlsoRight"] = rounds
    assert chosen() == "Right"
    judged.clear()
    clock["AlsoRight"] = [5.0] * autotune.ROUNDS
    assert chosen() == "AlsoRight" and not judged


@pytest.mark.parametrize(
    ("owner", "flag", "value"),
    [
        (torch.backends.cudnn, "allow_tf32", True),
        (torch.backends.cudnn, "deterministic", True),
        (torch.backends.cudnn, "benchmark", True),
        (registry, "gpu_of", lambda _: registry.Gpu("another", 90)),
    ],
)
def test_the_cache_is_keyed_on_what_matters(chosen, monkeypatch, judged, owner, flag, value):
    plant(monkeypatch, Right)
    chosen()
    monkeypatch.setattr(owner, flag, value)
    chosen()
    assert judged.count("Right") == 2


@pytest.mark.parametrize("text", ["{", "[]", '{"format": 2, "case": "", "results": 3}'])
def test_a_damaged_cache_is_made_again(chosen, monkeypatch, text):
    plant(monkeypatch, Right)
    chosen()
    for path in autotune.cache_folder().iterdir():
        path.write_text(text)
    assert (
        not autotune.stored_records()
        and chosen() == "Right"
        and len(autotune.stored_records()) == 1
    )


def test_only_a_wrong_value_is_a_lasting_verdict(chosen, monkeypatch, judged):
    plant(monkeypatch, planted.Failing, planted.Wrong)
    with pytest.warns(FallbackWarning):
        assert [chosen() for _ in range(3)] == ["reference"] * 3
    assert (judged.count("Failing"), judged.count("Wrong")) == (3, 1)


def test_a_process_tries_a_failing_variant_once(monkeypatch, judged):
    plant(monkeypatch, planted.Failing)
    with pytest.warns(FallbackWarning):
        for batch in (1, 100):
            select.choose("dt", "auto", torch.ones(batch, 3, 5, 5), (4,))
    assert judged.count("Failing") == 2  # in each of the two operations


@pytest.mark.parametrize("trouble", ["slow", "killed", FULL])
def test_after_two_bad_starts_a_healthy_process_gets_the_kernels(
    monkeypatch, children, rollout, trouble
):
    plant(monkeypatch, Right)
    children.trouble = trouble
    for _ in range(2):
        with pytest.warns(FallbackWarning, match="dt_loop=Right"):
            assert rollout() == "reference"
    children.trouble = None
    assert rollout() == "native"


def test_a_card_too_full_for_any_trial(monkeypatch, rollout):
    def full(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    plant(monkeypatch, Right)
    with monkeypatch.context() as patch, pytest.warns(FallbackWarning, match="out of memory"):
        patch.setattr(check.Scratch, "batch", full)
        assert rollout() == "reference"
    assert rollout() == "native"


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, RuntimeError])
def test_a_timing_that_fails_keeps_the_tables_order(chosen, monkeypatch, error):
    def failing(*_):
        raise error("the capture failed")

    plant(monkeypatch, Right, AlsoRight)
    monkeypatch.setattr(autotune, "measure", failing)
    assert chosen() == "Right"


def test_on_an_exclusive_card_the_check_runs_in_this_process(monkeypatch, children, rollout):
    plant(monkeypatch, planted.Wrong, Right, AlsoRight)
    children.trouble = LOCKED
    for _ in range(2):
        with pytest.warns(FallbackWarning, match=r"check: dt_loop=Wrong gives wrong [^;]*$"):
            assert rollout() == "native"
    assert children.started == 1


@pytest.mark.skipif(sys.platform != "linux", reason="affinity is Linux's")
def test_children_are_counted_by_the_cores_that_are_granted(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {4, 5, 6, 7})
    assert check.children_at_once(torch.device("cpu")) == 4
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert check.children_at_once(torch.device("cpu")) == 1


def test_a_mark_spares_the_child_only_for_the_source_that_ran(
    chosen, monkeypatch, children, judged
):
    def started_anew(cache):
        monkeypatch.setenv("IMR_FAST_CACHE", cache)
        children.started = 0
        judged.clear()
        assert chosen(backend="native") == "Right" and judged == ["Right"]
        return children.started

    plant(monkeypatch, Right)
    marks = Path("ran_on.json").resolve()
    marks.write_text(autotune.RAN_ON_FILE.read_text())
    monkeypatch.setattr(autotune, "RAN_ON_FILE", marks)
    assert started_anew("first") == 1
    (operation,) = dt.operations(dt.Sizes(4), gradient=False)
    case = registry.Case(operation, dt.Sizes(4), "few", torch.float32, torch.device("cpu"), H100)
    autotune.mark_as_run([(case, select.candidates("dt", case, "native")[0])])
    assert started_anew("second") == 0
    monkeypatch.setattr(autotune, "source_hash", lambda with_extension: "edited")
    assert started_anew("third") == 1


def test_forgotten_timings_are_taken_again(chosen, monkeypatch, clock, judged):
    plant(monkeypatch, Right, AlsoRight)
    clock["Right"] = [5.0] * autotune.ROUNDS
    assert chosen() == "Right"
    judged.clear()
    clock["AlsoRight"] = [1.0] * autotune.ROUNDS
    autotune.forget_timings()
    assert chosen() == "AlsoRight" and not judged


def test_an_endless_job_waits_for_every_variant(chosen, monkeypatch, judged):
    plant(monkeypatch, Right, AlsoRight)
    monkeypatch.setattr(autotune, "PATIENCE", 0)
    chosen()
    assert "AlsoRight" not in judged
    monkeypatch.setenv("IMR_FAST_CACHE", "another")
    with startup.job(examples=math.inf, depth=1):
        chosen()
    assert "AlsoRight" in judged


def test_a_small_job_takes_stored_verdicts_or_plain_pytorch(chosen, monkeypatch, children, clock):
    tables = [
        registry.TileRow(None, 32, size, registry.Tiles(n))
        for n, size in enumerate(["few", "some"], 1)
    ]
    plant(monkeypatch, Right, rows=tables)
    with startup.job(examples=3, depth=100), warnings.catch_warnings(action="error"):
        assert chosen() == "reference" and not children.started and not clock.timings
    assert chosen(batch=100) == "Right"  # whose tiles are others
    with startup.job(examples=3, depth=100), warnings.catch_warnings(action="error"):
        assert chosen() == "Right" and children.started == 1 and clock.timings == 1
        assert chosen(gradient=True) == "reference" and children.started == 1
        assert chosen(backend="native", gradient=True) == "Right"


@pytest.mark.parametrize("model", ["sudoku-small", "dt-maze-small"])
def test_solving_one_puzzle_starts_no_child(command, children, judged, model):
    puzzle = "53..7....6..195....98....6.8...6...34..8.3..17...2...6.6....28....419..5....8..79"
    if model == "dt-maze-small":
        puzzle = "maze.txt"
        Path(puzzle).write_text(maze_io.to_text(lattice_maze(9, True, "0")))
    command("solve", model, puzzle, "--device", "cpu", "--precision", "float32")
    assert not children.started and not judged


@pytest.mark.parametrize(
    "arguments",
    [
        ["evaluate", "sudoku-small", "--data", "sudoku", "--limit", 2, "--depth", 4, "--lyapunov"],
        ["evaluate", "dt-maze-small", "--data", "ood-mazes:9", "--limit", 2, "--depth", 4],
        ["predict", "dt-maze-small", "--data", "ood-mazes:9", "--limit", 2, "--depth", 4],
        ["train", *flags(TINY | {"evaluate": True})],
    ],
    ids=lambda arguments: " ".join(arguments[:2]),
)
def test_no_part_of_a_small_command_checks(monkeypatch, command, children, judged, arguments):
    monkeypatch.setattr(plots, "accuracy_plots", lambda _: {})
    out = "out.npy" if arguments[0] == "predict" else "out"
    command(*arguments, "--device", "cpu", "--precision", "float32", "--out", out)
    assert not children.started and not judged


def test_doctor_on_a_gpu_stores_what_it_finds(monkeypatch, command):
    plant(monkeypatch, planted.Wrong, Right)
    monkeypatch.setattr(doctor, "PAPER_SIZES", {"DT": ("dt", (4,))})
    printed = command("doctor", "--device", "cpu", status=1)
    assert "float16" in printed and "wrong" in printed and printed.count("chosen") == 2
    assert len(autotune.stored_records()) == 2


def test_a_thousand_mazes_to_depth_5000_are_worth_the_check(monkeypatch, children):
    def progress(done, total):
        assert not done, "it began without a check"

    plant(monkeypatch, Right)
    children.trouble = "interrupted"  # or the evaluation would go on for hours
    model = imr_fast.load("dt-maze-small")
    with pytest.raises(Interrupted):
        imr_fast.run_evaluation(model, "ood-mazes", depth=5_000, progress=progress)
    assert children.started


def test_one_call_of_a_model_starts_at_once(monkeypatch, children):
    plant(monkeypatch, Right)
    model = lively_dt(4)
    assert model(batch_for(model), depth=3).backend == "reference" and not children.started


def test_many_small_jobs_add_up(monkeypatch):
    plant(monkeypatch, Right)
    backends = []
    for _ in range(100):
        with torch.no_grad(), startup.job(examples=1, depth=1_000):
            backends.append(select.choose("dt", "auto", torch.ones(1, 3, 5, 5), (4,)).backend)
    assert 10 < backends.index("native") == backends.count("reference")


def test_the_check_leaves_the_caller_alone(chosen, monkeypatch):
    times = []
    monkeypatch.setattr(autotune, "measure", lambda *a: times.append(REAL_MEASURE(*a)) or times[0])
    monkeypatch.setattr(autotune, "needs_child", lambda *_: False)
    monkeypatch.setenv("IMR_FAST_CACHE", "/dev/null/unwritable")
    monkeypatch.setitem(registry.TYPICAL_ROWS, "many", 1)
    plant(monkeypatch, Right)
    before = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"), warnings.catch_warnings(action="error"):
        chosen()
    assert torch.equal(before, torch.get_rng_state())
    assert [len(each) for each in times] == [2]


def test_no_check_during_compilation(judged):
    torch.compiler.reset()
    model = small_eqr()
    with pytest.warns(FallbackWarning, match="cannot be checked"):
        out = torch.compile(model, backend="eager", fullgraph=True)(batch_for(model), depth=2)
    assert out.backend == "reference" and not judged and not autotune.stored_records()


def test_a_resumed_run_keeps_its_kernels(monkeypatch, clock, new_process):
    monkeypatch.setattr(select, "WORTH_CHECKING_SECONDS", 0)
    plant(monkeypatch, Right, AlsoRight)
    plans, build = [], dt.build

    def recording(plan, *arguments):
        plans.extend([str(plan)] * (torch.is_grad_enabled() and str(plan) != "reference"))
        return build(plan, *arguments)

    monkeypatch.setattr(dt, "build", recording)
    options = {"preset": "dt-imr", "width": 4, "batch": 2, "device": "cpu", "out": "run"}
    options |= {"data": "dt-mazes", "train_examples": 4, "validation_examples": 1, "outer_steps": 1}
    options |= {"depth": 2, "grad_steps": 1, "evaluate": False, "precision": "float32"}
    imr_fast.run_training(steps=1, **options)

    clock["AlsoRight"] = [1.0] * autotune.ROUNDS
    monkeypatch.setenv("IMR_FAST_CACHE", "another")
    new_process()
    imr_fast.run_training(steps=2, resume=True, **options)
    assert len(plans) >= 2 and set(plans) == {"native dt_loop=Right dt_step=Right"}
    assert "dt_step=AlsoRight" in str(select.choose("dt", "auto", torch.ones(2, 3, 24, 24), (4,)))
