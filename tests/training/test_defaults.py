"""With default settings, a run trains the model that was asked for, on the data that was named."""

import json
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import yaml
from torch import nn

import imr_fast
from imr_fast.core.model import Provenance, set_provenance
from imr_fast.training.config import Settings
from imr_fast.training.prepare import training_dtype
from tests import outside
from tests.helpers import TINY, flags, small_eqr
from tests.outside import running_maxima
from tests.training.runs import logged
from tests.training.test_puzzles import write_set

QUICK = {"batch": 6, "steps": 2, "evaluate": False, "device": "cpu", "log_every": 1}
SIZES = {"width": 8, "inner": 8, "test_depth": 2}


@pytest.fixture(autouse=True)
def no_page(monkeypatch):
    """Its pictures take most of the time."""
    monkeypatch.setattr("imr_fast.reports.write.write_page", lambda *_: None)


def train(**settings):
    """The run, and all that it said."""
    notes = []

    def listen(stage, done, total, figures):
        notes.append(figures.get("note", ""))

    run = imr_fast.run_training(progress=listen, **QUICK | settings)
    return run, " ".join(notes)


def test_a_tie_in_accuracy_goes_to_the_head_with_the_lower_loss():
    data = running_maxima(40, length=64)
    run, _ = train(model=outside.module(), data=data, method="finetune", steps=5, warmup=0)
    assert logged(run.folder, "validation_accuracy") == [0, 0]
    first, last = logged(run.folder, "validation_loss")
    assert last < first and run.best_step == 5


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_the_callers_autocast_trains_as_the_runs_own_does(optimizer):
    def losses(**settings):
        torch.manual_seed(0)
        model = outside.module(depth=2, grad_steps=2)
        settings |= {"steps": 4, "warmup": 0, "ema": 0.5, "optimizer": optimizer}
        run, _ = train(model=model, data=running_maxima(40), **settings)
        return logged(run.folder, "task_loss") + logged(run.folder, "validation_loss")

    with torch.autocast("cpu", torch.bfloat16):
        found = losses()
    assert found == pytest.approx(losses(precision="bfloat16"), rel=1e-6)


def tied():
    model = outside.module()
    model.head.weight = model.encode.weight
    return model


def test_a_tied_head_is_tuned_as_a_copy():
    model, data = tied(), running_maxima(40)
    embedding = model.encode.weight.detach().clone()
    run, _ = train(model=model, data=data, method="finetune", warmup=0, select="loss")
    assert torch.equal(run.model.encode.weight, embedding)
    assert not torch.equal(run.model.head.weight, embedding)
    loaded = imr_fast.load(run.folder, model=tied())
    torch.testing.assert_close(loaded.state_dict(), run.model.state_dict(), rtol=0, atol=0)
    resumed, _ = train(model=tied(), data=data, out=run.folder, resume=True, steps=3)
    assert torch.equal(resumed.model.encode.weight, embedding)


def test_a_head_that_reads_the_embedding_never_changes_it():
    embedding, step = nn.Embedding(8, outside.WIDTH), outside.Step()
    before = embedding.weight.detach().clone()
    parts = {"encode": embedding, "start": torch.zeros_like, "depth": 2, "grad_steps": 1}
    model = imr_fast.ImR(step, lambda state: state @ embedding.weight.T, **parts)
    run, _ = train(model=model, data=running_maxima(40), method="finetune", warmup=0, select="loss")
    assert torch.equal(embedding.weight, before) and run.best_step == 2


def test_weights_that_only_the_start_reaches_are_named_before_the_first_update(recwarn):
    def model(grad_steps):
        layer = nn.Linear(8, 8)
        parts = {"encode": nn.Embedding(8, 8), "start": lambda e: e, "grad_steps": grad_steps}
        return imr_fast.ImR(lambda s, x: layer(s).tanh(), nn.Linear(8, 8), depth=3, **parts)

    train(model=model(3), data=running_maxima(20))
    train(model=outside.module(), data=running_maxima(20))
    assert not [each for each in recwarn if "never" in str(each.message)]
    with pytest.warns(UserWarning, match=r"encode\.weight.*never"):
        train(model=model(2), data=running_maxima(20), steps=0)


@pytest.mark.parametrize("preset", [{}, {"preset": "demo"}])
def test_a_new_runs_decay_spans_its_steps(preset):
    settings = TINY | preset | {"steps": 8, "lr": 1.0}
    rates = logged(imr_fast.run_training(settings).folder, "lr")
    assert rates[4] == pytest.approx(0.51) and rates[-1] == pytest.approx(0.02)
    assert logged(imr_fast.run_training(settings, decay_steps=4).folder, "lr")[3:] == [0.02] * 5


def test_a_copied_runs_decay_spans_its_new_steps():
    imr_fast.run_training(TINY, out="first")
    assert imr_fast.run_training("first/settings.yaml", steps=7).settings.decay_steps == 7


def test_more_steps_keep_the_stored_schedule_and_say_so():
    imr_fast.run_training(TINY, out="run", lr=1.0)
    _, said = train(out="run", resume=True, steps=6)
    assert logged("run", "lr")[3:] == [0.02] * 3
    assert "ends at update 4" in said and "2%" in said


def sorted_by_class():
    """1,000 rows, of which `always_zero` gets the first 200 right."""
    np.savez("sorted.npz", x=np.zeros((1000, 2), np.float32), y=np.arange(1000) // 200)
    return "sorted.npz"


def always_zero():
    head = nn.Linear(2, 5)
    head.bias.data[0] = 9
    return imr_fast.ImR(lambda s, x: s + x, head, start=torch.zeros_like, depth=1, grad_steps=1)


def test_validation_and_test_data_that_the_user_names_are_used_whole():
    data = torch.ones(10, 2), torch.zeros(10).long()
    named = {"validation_data": sorted_by_class(), "test_data": "sorted.npz", "test_depth": 1}
    run, said = train(model=always_zero(), data=data, batch=500, steps=0, **named)
    assert logged(run.folder, "validation_accuracy") == [0.2] and "sample" not in said


def test_a_cap_is_a_seeded_sample_and_is_said():
    data = torch.ones(10, 2), torch.zeros(10).long()
    capped = {"validation_data": sorted_by_class(), "validation_examples": 200, "steps": 0}
    capped |= {"test_data": "sorted.npz", "test_examples": 200, "test_depth": 1, "batch": 100}
    run, said = train(model=always_zero(), data=data, evaluate=True, **capped)
    assert logged(run.folder, "validation_accuracy") == [pytest.approx(0.2, abs=0.08)]
    assert run.report["accuracy"]["mean"] == [pytest.approx(0.2, abs=0.08)]
    assert "sample of 200" in said and any("sample of 200" in n for n in run.report["notes"])
    first, _ = train(model=always_zero(), data=data, sampling="first", **capped)
    assert logged(first.folder, "validation_accuracy") == [1]


def test_fine_tuning_inherits_no_cap_for_data_that_the_user_names(command):
    imr_fast.run_training(TINY, steps=0, out="base")
    short = {"steps": 0, "depth": 1, "burn_in": 0, "validation_depth": 1, "test_depth": 1}
    command("finetune", "base", *flags(short), "--test-data=sudoku:size=4,count=9", "--out=tuned")
    assert json.loads(Path("tuned/eval/report.json").read_text())["examples"] == 9


def folder_of(puzzles, examples_each, **facts):
    rng = np.random.default_rng(0)
    rows = rng.integers(1, 5, (puzzles, examples_each, 12))
    identifiers = np.arange(puzzles) % facts["num_puzzle_identifiers"]
    groups = [[(number, x, x)] for number, x in zip(identifiers, rows, strict=True)]
    write_set("data/train", groups, vocab_size=5, **facts)
    return "data"


def test_only_a_preset_that_is_named_caps_a_folder(command):
    data = folder_of(3000, 1, num_puzzle_identifiers=1)
    run, said = train(data=data, steps=0, batch=200, **SIZES)
    assert "2,800 examples of data, 200 for validation" in said
    _, said = train(data=data, steps=0, batch=200, preset="quickstart", **SIZES)
    assert "1,000 examples of data" in said and "sample" in said
    imr_fast.save(small_eqr(cells=12, width=8), "base")
    Path("data/train/dataset.json").write_text('{"vocab_size": 6}')
    short = {"steps": 0, "depth": 1, "burn_in": 0, "validation_depth": 1, "evaluate": False}
    command("finetune", "base", "--data", data, *flags(short), "--out", "tuned")
    assert yaml.safe_load(Path("tuned/settings.yaml").read_text())["train_examples"] is None
    assert run.settings.train_examples is None


@pytest.mark.parametrize("examples_each", [1, 2])
def test_every_puzzles_embedding_is_trained(examples_each):
    data = folder_of(1280, examples_each, num_puzzle_identifiers=1280)
    small = SIZES | {"batch": 1280, "steps": 1, "depth": 1, "grad_steps": 1, "outer_steps": 1}
    run, _ = train(data=data, model="trm", **small)
    assert run.model.prefix.any(1).all()


def test_a_report_never_outlives_the_checkpoint_that_it_describes(command):
    settings = {"data": running_maxima(40), "out": "run", "warmup": 0, "decay_steps": 50}
    train(model=outside.module(), evaluate=True, test_depth=2, **settings)
    assert Path("run/eval/report.json").exists()
    assert train(model=outside.module(), resume=True, steps=6, **settings)[0].best_step == 6
    command("compare", "run", status=2)


class Scaled(outside.Step):
    def __init__(self, gain):
        super().__init__()
        self.gain = gain

    def forward(self, state, x):
        return self.gain * super().forward(state, x)


def test_a_run_is_not_resumed_with_a_model_of_other_attributes():
    def model(gain):
        module = outside.module()
        module.step = Scaled(gain)
        return module

    def anneal(stage, done, total, figures):
        first.step.gain *= 0.5

    first, settings = model(1), QUICK | {"data": running_maxima(20), "out": "run"}
    imr_fast.run_training(settings, model=first, progress=anneal)
    other = model(-1)
    before = {name: weight.clone() for name, weight in other.state_dict().items()}
    with pytest.raises(ValueError, match="another model"):
        imr_fast.run_training(settings, model=other, resume=True, steps=3)
    torch.testing.assert_close(other.state_dict(), before)
    assert imr_fast.run_training(settings, model=first, resume=True, steps=3).step == 3
    assert imr_fast.run_training(settings, model=model(1), resume=True, steps=4).step == 4


HEADS = {"data": TINY["data"], "train_examples": 8, "validation_examples": 2, "batch": 2}
HEADS |= {"depth": 2, "burn_in": 0, "validation_depth": 2, "steps": 3, "log_every": 1}
HEADS |= {"evaluate": False}


def interrupted_heads(command, monkeypatch):
    """Seed 0 is stopped after an update, and seed 1 has not begun."""
    imr_fast.save(small_eqr(cells=16), "base")
    opened = Path.open

    def stop_at_a_log_line(path, mode="r", *more, **options):
        if (path.name, mode) == ("metrics.jsonl", "a") and path.stat().st_size:
            os.kill(os.getpid(), signal.SIGTERM)
        return opened(path, mode, *more, **options)

    several = "finetune", "base", "--seeds", 0, 1, "--out", "all"
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", stop_at_a_log_line)
        command(*several, *flags(HEADS), "--lr", 0.5, status=143)
    return *several, "--resume"


def test_heads_that_have_not_begun_are_resumed_with_the_stored_settings(command, monkeypatch):
    command(*interrupted_heads(command, monkeypatch), *flags(HEADS))
    assert logged("all/mean-0", "lr") == logged("all/mean-1", "lr") == [0.5] * 3


@pytest.mark.parametrize("changed", ["head", "embedding"])
def test_heads_are_not_resumed_on_another_base(command, monkeypatch, changed):
    resume = interrupted_heads(command, monkeypatch)
    base = imr_fast.load("base")
    getattr(base, changed).data += 1
    imr_fast.save(base, "base")
    assert "not the model" in command(*resume, *flags(HEADS), status=2)
    assert not Path("all/mean-1").exists()


WANDB = """
runs = []
class Run:
    def __init__(self, name): self.name, self.lines, self.is_open = name, 0, True
    def log(self, figures, step): self.lines += 1
    def finish(self): self.is_open = False
def init(name, reinit="default", **_):
    # As W&B does in a script, where a run is still open.
    if reinit != "create_new" and runs and runs[-1].is_open:
        return runs[-1]
    runs.append(Run(name))
    return runs[-1]
"""


def test_each_head_logs_to_a_wandb_run_of_its_own(command, monkeypatch):
    Path("wandb.py").write_text(WANDB)
    monkeypatch.syspath_prepend(".")
    imr_fast.save(small_eqr(cells=16), "base")
    command("finetune", "base", "--readouts", "mean", "last", "--wandb", "x", *flags(HEADS))
    runs = sys.modules.pop("wandb").runs
    assert {run.name: run.lines for run in runs} == {"mean-0": 5, "last-0": 5}


def test_an_own_loss_scores_negative_integer_targets():
    class Signs(outside.Difference):
        def augment(self, x, target, rng):
            return x, target

    model = outside.Relaxation()
    nn.init.zeros_(model.out.weight)
    nn.init.ones_(model.out.bias)
    data = torch.zeros(10, 2), torch.tensor([1, -1] * 5)
    run, _ = train(model=model, data=data, validation_data=data, task=Signs(), steps=0)
    assert logged(run.folder, "validation_loss") == [pytest.approx(2)]


@pytest.mark.parametrize("reading", [{"readout": "last"}, {"burn_in": 2}])
def test_the_checkpoint_and_the_runs_own_report_keep_the_readout_and_burn_in(reading):
    x, y = running_maxima(20)
    run, _ = train(model=outside.module(), data=(x, y), evaluate=True, test_depth=5, **reading)
    assert run.report["burn_in"] == reading.get("burn_in", 0)
    loaded = imr_fast.load(run.folder, model=outside.module())
    out = loaded(x, depth=5, burn_in=reading.get("burn_in", 4))
    assert np.array_equal(imr_fast.predict(loaded, x, depth=5), out.mean_logits.argmax(-1))


def test_fine_tuning_leaves_the_running_statistics_of_the_dynamics():
    model = outside.module()
    model.step.net.append(nn.BatchNorm1d(10))
    model.head = nn.Sequential(nn.BatchNorm1d(10, affine=False), model.head)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    train(model=model, data=running_maxima(20), method="finetune", out="run")
    after = safetensors.torch.load_file("run/last.safetensors")
    changed = {name for name in before if not torch.equal(before[name], after[f"model/{name}"])}
    assert changed == {name for name in before if name.startswith("head.")}


def test_a_float64_run_resumes_exactly_in_a_module_that_was_built_in_float32():
    settings = {"data": running_maxima(20), "precision": "float64", "decay_steps": 9}
    for out, steps, resume in (("whole", 4, False), ("parts", 2, False), ("parts", 4, True)):
        torch.manual_seed(0)
        train(model=outside.module(), out=out, steps=steps, resume=resume, **settings)
    assert logged("parts", "task_loss") == logged("whole", "task_loss")


def test_a_head_is_not_tuned_on_classes_where_its_model_had_its_own_task():
    class Shifted(imr_fast.Task):
        def loss(self, logits, target, x):
            return super().loss(logits.roll(1, -1), target, x)

    settings = {"data": running_maxima(20)}
    train(model=outside.module(), task=Shifted(), out="base", **settings)
    with pytest.raises(ValueError, match="Pass it as task="):
        train(model=outside.module(), init="base", method="finetune", **settings)


def test_a_comparison_never_outlives_its_heads(command, monkeypatch):
    monkeypatch.setattr("imr_fast.reports.plots.accuracy_plots", lambda _: {})
    imr_fast.save(small_eqr(cells=16), "base")
    heads = "finetune", "base", "--seeds", 0, "--out", "all"
    command(*heads, *flags(HEADS | {"evaluate": True, "test_depth": 2, "test_examples": 2}))
    assert Path("all/comparison.md").exists()
    command(*heads, "--resume", "--steps", 4, "--no-evaluate")
    assert not Path("all/comparison.md").exists()


@pytest.mark.parametrize(
    ("method", "trained_in", "asked", "dtype"),
    [
        ("finetune", "bfloat16", "auto", torch.bfloat16),
        ("finetune", "float32", "auto", torch.float32),
        ("finetune", None, "auto", torch.float32),
        ("finetune", "float32", "bfloat16", torch.bfloat16),
        ("deep-supervision", "float32", "auto", torch.bfloat16),
    ],
)
def test_a_gpu_fine_tunes_in_bfloat16_only_what_was_trained_in_it(
    monkeypatch, method, trained_in, asked, dtype
):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    model = small_eqr()
    set_provenance(model, Provenance(dtype=trained_in))
    settings = Settings(method=method, init="base", precision=asked)
    assert training_dtype(settings, model, torch.device("cuda")) == dtype


def test_every_target_of_a_dataset_must_be_a_whole_number():
    x, y = running_maxima(600)
    y = y.float()
    y[1, 0] = torch.nan  # is not scored
    settings = {
        "model": outside.module,
        "batch": 600,
        "steps": 1,
        "validation_data": (x[:4], y[:4]),
    }
    train(data=torch.utils.data.TensorDataset(x, y), **settings)
    y[301, 0] = 2.5  # not in the sample that is checked beforehand
    with pytest.raises(ValueError, match=r"not whole numbers.*2\.5"):
        train(data=torch.utils.data.TensorDataset(x, y), **settings)


def test_stablemax_reaches_a_loss_that_builds_on_the_default_one():
    seen = []

    class Doubled(imr_fast.Task):
        def loss(self, logits, target, x):
            seen.append(logits.dtype)
            return 2 * super().loss(logits, target, x)

    def first_loss(**settings):
        run, _ = train(model=outside.module, data=running_maxima(20), steps=1, **settings)
        return logged(run.folder, "task_loss")[0]

    task = Doubled()
    plain = {loss: first_loss(loss=loss) for loss in ("stablemax", "softmax")}
    assert plain["stablemax"] != pytest.approx(plain["softmax"], rel=1e-4)
    for loss, value in plain.items():
        assert first_loss(loss=loss, task=task) == pytest.approx(2 * value)
    assert set(seen) == {torch.float32} and type(task) is Doubled  # not the scores, in float64


def test_a_run_says_which_of_the_named_validation_examples_it_leaves_out():
    x, y = running_maxima(20)
    np.savez("train.npz", inputs=x[:15], targets=y[:15])
    np.savez("val.npz", inputs=x[12:], targets=y[12:])
    _, said = train(model=outside.module, data="train.npz", validation_data="val.npz")
    assert "3 of 8 validation examples are also training examples" in said


def test_a_new_run_says_so_if_its_decay_ends_before_it_does():
    Path("extended.yaml").write_text("steps: 8\ndecay_steps: 1\n")
    notes = []
    imr_fast.run_training(
        "extended.yaml",
        model=outside.module,
        data=running_maxima(20),
        progress=lambda *call: notes.append(call[-1].get("note", "")),
        **QUICK,
    )
    assert any("decay ends at update 1" in note for note in notes)
