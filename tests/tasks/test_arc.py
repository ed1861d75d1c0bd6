"""ARC from its own JSON: the token folder, its identifiers, and the submission."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import imr_fast
from tests.helpers import FIXTURES

FILES = FIXTURES / "files"
CHALLENGES = FILES / "arc-json/evaluation_challenges.json"
TASKS = json.loads(CHALLENGES.read_text())
SOLUTIONS = json.loads((FILES / "arc-json/evaluation_solutions.json").read_text())
BUILD = FILES / "arc-other-build"


def array(folder, kind):
    return np.load(f"{folder}/all__{kind}.npy")


def oracle(folder):
    """A model whose answers are the folder's labels."""
    labels = dict(zip(map(bytes, array(folder, "inputs")), array(folder, "labels"), strict=True))

    def encode(x):
        found = np.stack([labels[bytes(row)] for row in x.numpy().astype(np.uint8)])
        return torch.nn.functional.one_hot(torch.from_numpy(found).long(), 12).float()

    return imr_fast.ImR(lambda s, x: x, lambda s: s, encode=encode, start=torch.zeros_like)


def oracle_of_the_export():
    return oracle("arc/test")


def test_two_tasks_with_two_demonstrations_and_one_question_each(command):
    command("data", "export", CHALLENGES, "--out", "arc", "--augmentations", 0)
    assert json.loads(Path("arc/identifiers.json").read_text()) == ["<blank>", *TASKS]
    assert array("arc/train", "puzzle_indices").tolist() == [0, 2, 4]
    assert array("arc/test", "puzzle_indices").tolist() == [0, 1, 2]
    assert array("arc/test", "labels")[0].reshape(30, 30)[:4, :5].tolist() == [
        [7, 5, 4, 1, 0],
        [3, 5, 6, 1, 0],
        [1, 1, 1, 0, 0],
        [0, 0, 0, 0, 0],
    ]


def test_upstreams_builder_makes_the_same_unaugmented_examples(command):
    command("data", "export", BUILD / "own-data/test_puzzles.json", "--out", "arc")
    for kind in ("inputs", "labels"):
        ours, theirs = array("arc/test", kind)[::8], array(BUILD / "own-data/test", kind)[::3]
        assert sorted(map(bytes, ours)) == sorted(map(bytes, theirs))
    ours, theirs = (
        json.loads((Path(f) / "test/dataset.json").read_text()) for f in ("arc", BUILD / "own-data")
    )
    assert theirs.keys() <= ours.keys()
    assert json.loads(Path("arc/test_puzzles.json").read_text()) == json.loads(
        (BUILD / "own-data/test_puzzles.json").read_text()
    )


@pytest.mark.parametrize("split", ["train", "test"])
def test_the_labels_vote_to_100_percent_through_every_augmentation(command, split):
    command("data", "export", CHALLENGES.parent, "--out", "arc", "--augmentations", 15)
    names = json.loads(Path("arc/identifiers.json").read_text())
    assert {name.split("|||")[1] for name in names if "|" in name} == {f"t{n}" for n in range(8)}
    report = imr_fast.run_evaluation(oracle(f"arc/{split}"), f"arc/{split}", depth=1)
    assert report["pass@1"] == {"mean": 1.0, "last": 1.0} and report["voted_puzzles"] == 2
    questions = {"train": 4, "test": 2}[split]
    assert len({row.mean_ballot for row in report.rows}) == questions  # no vote goes astray


@pytest.mark.parametrize("source", ["arc", "alone/evaluation_challenges.json", "unsolved"])
def test_predict_writes_two_attempts_for_each_question(command, source):
    Path("alone").mkdir()
    shutil.copy(CHALLENGES, "alone")
    command("data", "export", CHALLENGES, "--out", "arc")
    command("data", "export", "alone", "--out", "unsolved")
    imr_fast.save(imr_fast.ImR(torch.nn.Identity(), torch.nn.Identity()), "none.safetensors")
    model = "--model", f"{__name__}:oracle_of_the_export"
    command(
        "predict", "none.safetensors", *model, "--data", source, "--depth", 1, "--out", "s.json"
    )
    assert json.loads(Path("s.json").read_text()) == {
        name: [{"attempt_1": grid, "attempt_2": grid} for grid in grids]
        for name, grids in SOLUTIONS.items()
    }


def test_questions_without_solutions_cannot_be_scored(command):
    shutil.copy(CHALLENGES, ".")
    command("data", "export", CHALLENGES, "--out", "arc")
    with pytest.raises(ValueError, match="task 468d381c has no solution"):
        imr_fast.run_evaluation(oracle("arc/test"), CHALLENGES.name, depth=1)


@pytest.mark.parametrize("layout", ["files", "kaggle"])
def test_only_training_tasks_give_their_questions_to_training(command, layout):
    for subset, (name, task) in zip(("training", "evaluation"), TASKS.items(), strict=True):
        Path(f"in/data/{subset}").mkdir(parents=True)
        if layout == "files":
            whole = task | {"test": [task["test"][0] | {"output": SOLUTIONS[name][0]}]}
            Path(f"in/data/{subset}/{name}.json").write_text(json.dumps(whole, indent=1))
            continue
        Path(f"in/arc-agi_{subset}_challenges.json").write_text(json.dumps({name: task}))
        Path(f"in/arc-agi_{subset}_solutions.json").write_text(json.dumps({name: SOLUTIONS[name]}))
    if layout == "kaggle":
        shutil.copy("in/arc-agi_training_challenges.json", "in/arc-agi_test_challenges.json")
        Path("in/sample_submission.json").write_text('{"a": [{"attempt_1": [[0]]}]}')
    command("data", "export", "in", "--out", "arc", "--augmentations", 0)
    assert array("arc/train", "puzzle_indices").tolist() == [0, 3, 5]
    assert array("arc/test", "puzzle_identifiers").tolist() == [2]


def test_the_json_and_its_export_are_the_same_data(command):
    command("data", "export", CHALLENGES, "--out", "arc")
    model = oracle("arc/test")
    reports = [imr_fast.run_evaluation(model, data, depth=1) for data in ("arc", CHALLENGES)]
    assert reports[0]["data_sha256"] == reports[1]["data_sha256"]
    assert any("7 augmentations" in note for note in reports[1]["notes"])


@pytest.mark.parametrize(
    ("grid", "message"),
    [([[1, 2], [3]], "rows of one length"), ([[10]], "holds 10"), ([[0] * 31], "side")],
)
def test_a_damaged_grid_is_named(command, grid, message):
    task = {"train": [{"input": [[1]], "output": grid}], "test": [{"input": [[1]]}]}
    Path("abc.json").write_text(json.dumps(task))
    printed = command("data", "export", "abc.json", "--out", "arc", status=2)
    assert "ARC task abc: train[0]" in printed and message in printed
    assert not Path("arc").exists()


def test_a_table_of_embeddings_is_checked_against_its_folder():
    model = imr_fast.load(BUILD / "run")
    with pytest.raises(ValueError, match=r"10 puzzle identifiers.*13 rows"):
        imr_fast.run_evaluation(model, BUILD / "other-data", depth=1)
    report = imr_fast.run_evaluation(model, BUILD / "own-data", depth=1, limit=2)
    assert not any("identifier" in note for note in report["notes"])


def test_training_on_new_puzzles_grows_the_table_from_its_mean(command):
    case = FILES / "arc-new-puzzles"
    start = "train", "--preset", "arc-trm", "--init", case / "run", "--data", case / "data"
    small = "--steps", 1, "--batch", 2, "--depth", 2, "--grad-steps", 1, "--outer-steps", 1
    command(*start, *small, "--validation-examples", 1, "--no-evaluate", "--out", "run")
    table = imr_fast.load("run").prefix.detach().numpy()
    is_mean = np.isclose(table, np.load(case / "expected-row.npy")).all(1)
    assert len(table) == 17 and is_mean.sum() >= 15


def test_no_file_in_a_folder_of_tasks_is_passed_over_without_a_word(command):
    pair = {"input": [[1]], "output": [[2]]}
    Path("in").mkdir()
    Path("in/a.json").write_text(json.dumps({"train": [pair], "test": [pair]}))
    Path("in/b.JSON").write_text(json.dumps({key: [{"id": 1} | pair] for key in ("train", "test")}))
    Path("in/c.json").write_text("")
    printed = command("data", "export", "in", "--out", "arc", "--augmentations", 0)
    assert "c.json: holds no ARC task, and is left out" in printed
    assert json.loads(Path("arc/identifiers.json").read_text()) == ["<blank>", "a", "b"]


def test_a_folder_in_no_format_is_not_blamed_on_the_augmentations(command):
    Path("in").mkdir()
    assert "an empty folder" in command("data", "export", "in", "--augmentations", 1, status=2)


def test_from_challenges_without_solutions_to_a_submission(command):
    shutil.copy(CHALLENGES, ".")
    data = "--data", CHALLENGES.name
    start = "train", "--preset", "arc-trm", "--init", BUILD / "run", *data, "--out", "run"
    small = "--steps", 1, "--batch", 2, "--depth", 2, "--grad-steps", 1, "--outer-steps", 1
    assert "--no-evaluate" in command(*start, *small, status=2)
    command(*start, *small, "--validation-examples", 1, "--no-evaluate")
    command("predict", "run", *data, "--depth", 1, "--out", "s.json")
    assert json.loads(Path("s.json").read_text()).keys() == TASKS.keys()
