"""The commands predict, solve and generate: a model's answers for inputs that have no labels."""

import json as jsonlib  # `solve` has a flag of that name
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import torch
import tyro

from imr_fast.checkpoints.load import load
from imr_fast.cli import console, loading
from imr_fast.core.model import info_of, provenance_of
from imr_fast.core.tensors import working_device
from imr_fast.data.readers import write_array
from imr_fast.errors import InputError, check_count
from imr_fast.evaluation.job import Job, Options, compute_in, default_depth
from imr_fast.evaluation.solve import Attempt, Predictor, non_finite_note, solve_all
from imr_fast.files import path_of, write_bytes, write_text
from imr_fast.models import generation
from imr_fast.reports.write import write_csv
from imr_fast.tasks import arc
from imr_fast.tasks.sources import MazePuzzle, Puzzle, files_of, puzzles_for

FORMAT = 1  # of the .jsonl and .csv files of answers


def predict(
    checkpoint: loading.Checkpoint,
    /,
    data: str,
    out: Path,
    overwrite: bool = False,
    depth: int | None = None,
    readout: Literal["mean", "last"] | None = None,
    burn_in: int | None = None,
    split: str = "test",
    limit: int | None = None,
    batch: int | None = None,
    seed: int = 0,
    backend: str = "auto",
    model: loading.Factory = None,
    task: loading.TaskName = None,
    config: loading.Config = (),
    ema: loading.Ema = True,
    device: loading.Device = "auto",
    precision: loading.Precision = "auto",
    cuda_graph: loading.CudaGraph = False,
) -> None:
    """Write a model's answer for each input, in the inputs' order and form.

    Args:
        data: The inputs: a .npy or .npz, a file of puzzles, a data folder, or a built-in source.
            No labels are needed.
        out: The file for the answers. It must end in .jsonl, .csv or .npy; or in .json for an ARC
            submission with two attempts for each question.
        overwrite: Replace that file if it exists.
        depth: The recurrent updates for each example; by default 512.
        readout: Predict from the mean over the trajectory, or from its last state. By default it
            is the one that the model was trained on, or else the mean.
        burn_in: The first updates to leave out of the mean; by default as many as in training.
        split: Which split to read, where the source has several.
        limit: Answer only the first N inputs of each size.
        batch: The number of examples that run at once. By default it suits the device's memory.
        seed: The seed of the random starts, and of any random numbers that the step draws.
        backend: The kernels to run: auto, reference, native or triton.
    """
    out = path_of(out)
    suffix = out.suffix.lower()
    if suffix not in _WRITERS:
        raise InputError(f"{out}: --out must end in one of {', '.join(_WRITERS)}")
    if out.exists() and (not overwrite or out.is_dir() or _is_input(out, data, checkpoint)):
        raise InputError(f"{out}: exists; choose another name, or --overwrite if it is no input")
    dtype = loading.named_dtype(precision)
    network = loading.open_model(
        checkpoint, model, working_device(device), dtype, config, ema=ema, cuda_graph=cuda_graph
    )
    console.say(loading.introduction(checkpoint, network))
    loading.find_code_here(task)
    options = Options(
        depth=default_depth(network) if depth is None else depth,
        readout=readout,
        burn_in=burn_in,
        split=split,
        limit=limit,
        batch=batch,
        seed=seed,
        backend=backend,
    )
    with compute_in(network, dtype or loading.default_dtype(network)):
        predictor = Predictor(network, data, task, options)
        inputs = predictor.inputs.data
        shapes = {part.inputs.shape[1:] for part in inputs.parts}
        if suffix == ".npy" and (len(shapes) > 1 or inputs.parts[0].lengths is not None):
            raise InputError(f"{out}: the inputs differ in size, so write a .jsonl or a .csv")
        if suffix == ".json":
            arc.check_submission(inputs)
        console.say(*inputs.assumptions, _readout_note(predictor.job))
        with console.progress_bars() as bars:
            attempts = predictor.run(lambda done: bars("predicting", done, len(inputs), {}))
    _WRITERS[suffix](out, predictor, attempts)
    console.say(*_rerun_note(attempts), *non_finite_note(attempts))
    if suffix == ".json":
        console.say(f"Wrote a submission, by a vote among {len(attempts):,} answers, to {out}")
    else:
        console.say(f"Wrote {len(attempts):,} answers to {out}")


def _is_input(out: Path, data: str, checkpoint: str) -> bool:
    """Tell whether `out` is read, also under another name or as one of a folder's own files."""
    inputs = [path_of(checkpoint), *files_of(path_of(data))]
    return any(path.is_file() and out.samefile(path) for path in inputs)


def _readout_note(job: Job) -> str:
    depth = job.options.depth
    if job.readout == "last":
        note = f"Reading the last state, at depth {depth:,}."
    else:
        note = f"Reading the mean over depths {job.burn_in + 1:,} to {depth:,}."
    trained = provenance_of(job.model).readout
    return f"{note} The model was trained on the {trained} readout." if trained else note


def _rerun_note(attempts: Sequence[Attempt]) -> list[str]:
    reruns = sum(attempt.rerun for attempt in attempts)
    if not reruns:
        return []
    return [f"{reruns:,} of {len(attempts):,} overflowed float16, and were run again in float32."]


def _write_npy(path: Path, predictor: Predictor, attempts: list[Attempt]) -> None:
    write_array(path, np.stack(predictor.answers(attempts)))


def _write_jsonl(path: Path, predictor: Predictor, attempts: list[Attempt]) -> None:
    lines = []
    for number, attempt in enumerate(attempts):
        answer = None
        if attempt.finite:
            prediction = attempt.prediction.numpy()
            text = predictor.inputs.text(number, prediction)
            answer = text or predictor.inputs.answer(number, prediction).tolist()
        lines.append(jsonlib.dumps({"format": FORMAT, "example": number, "answer": answer}))
    write_text(path, "\n".join(lines) + "\n")


def _write_csv(path: Path, predictor: Predictor, attempts: list[Attempt]) -> None:
    """Give each cell a column, so that no spreadsheet takes a grid for one long number."""
    answers = predictor.answers(attempts)
    widest = max(answer.size for answer in answers)
    lines = (
        [FORMAT, number, *(answer.ravel().tolist() if attempt.finite else [])]
        for number, (answer, attempt) in enumerate(zip(answers, attempts, strict=True))
    )
    write_csv(path, ["format", "example", *(f"answer_{n}" for n in range(widest))], lines)


def _write_submission(path: Path, predictor: Predictor, attempts: list[Attempt]) -> None:
    predictions = [attempt.prediction.numpy() if attempt.finite else None for attempt in attempts]
    write_text(path, jsonlib.dumps(arc.submission(predictor.inputs.data, predictions)))


_WRITERS: dict[str, Callable[[Path, Predictor, list[Attempt]], None]] = {
    ".jsonl": _write_jsonl,
    ".csv": _write_csv,
    ".npy": _write_npy,
    ".json": _write_submission,
}


def solve(
    checkpoint: loading.Checkpoint,
    file: Annotated[str, tyro.conf.arg(metavar="FILE")] = "-",
    /,
    json: bool = False,
    picture: Path | None = None,
    depth: int | None = None,
    restarts: int = 16,
    readout: Literal["mean", "last"] | None = None,
    burn_in: int | None = None,
    model: loading.Factory = None,
    config: loading.Config = (),
    ema: loading.Ema = True,
    device: loading.Device = "auto",
    precision: loading.Precision = "auto",
    cuda_graph: loading.CudaGraph = False,
) -> None:
    """Solve Sudoku puzzles or mazes, and check each answer by the rules.

    Args:
        file: A file of puzzles, one puzzle written out, or - for standard input.
        json: Print a line of JSON for each puzzle, with the keys "puzzle", "answer" and "valid".
        picture: Also draw the solved maze into this new PNG file. Several mazes are numbered.
        depth: The most recurrent updates for one try; by default 256, and 5,000 for Deep Thinking.
        restarts: The most tries for one puzzle, if the model starts from a random state.
        readout: Both readouts are checked. This one comes first, and gives the failed attempt of
            an unsolved puzzle. By default it is the one that the model was trained on.
        burn_in: The first updates to leave out of the mean; by default as many as in training.
    """
    dtype = loading.named_dtype(precision)
    network = loading.open_model(
        checkpoint, model, working_device(device), dtype, config, ema=ema, cuda_graph=cuda_graph
    )
    if info_of(network).task == "text":
        raise InputError(f"{checkpoint}: is a language model; `imr-fast generate` continues a text")
    task, puzzles = puzzles_for(file, network)
    pictures = [] if picture is None else _picture_paths(path_of(picture), puzzles)
    console.say(loading.introduction(checkpoint, network), stderr=True)
    options = Options(
        depth=task.solving_depth if depth is None else depth,
        restarts=restarts,
        readout=readout,
        burn_in=burn_in,
    )
    attempts = []
    with compute_in(network, dtype or loading.default_dtype(network)):
        inputs = [puzzle.model_input() for puzzle in puzzles]
        for place, attempt in enumerate(solve_all(network, task, inputs, options)):
            puzzle = puzzles[place]
            attempts.append(attempt)
            if pictures and attempt.valid and isinstance(puzzle, MazePuzzle):
                write_bytes(pictures[place], puzzle.png(attempt.prediction.numpy()))
            print(_as_json(puzzle, attempt) if json else _as_text(place + 1, puzzle, attempt))
    if not json and len(puzzles) > 1:
        console.say(f"Solved {sum(attempt.valid for attempt in attempts):,} of {len(puzzles):,}.")
    console.say(*_rerun_note(attempts), stderr=json)


def _picture_paths(picture: Path, puzzles: list[Puzzle]) -> list[Path]:
    """Name a new file for each maze."""
    paths = [picture]
    if len(puzzles) > 1:
        paths = [picture.with_stem(f"{picture.stem}-{n}") for n in range(1, len(puzzles) + 1)]
    if not isinstance(puzzles[0], MazePuzzle) or any(path.exists() for path in paths):
        raise InputError(f"{picture}: --picture is for mazes, and needs a name that is not taken")
    return paths


def _as_json(puzzle: Puzzle, attempt: Attempt) -> str:
    answer = puzzle.text(attempt.prediction.numpy()) if attempt.finite else None
    return jsonlib.dumps({"puzzle": puzzle.text(), "answer": answer, "valid": attempt.valid})


def _as_text(number: int, puzzle: Puzzle, attempt: Attempt) -> str:
    if attempt.valid:
        drawing = puzzle.drawing(attempt.prediction.numpy())
        return f"Puzzle {number}: solved at depth {attempt.depth}\n{drawing}\n"
    cause = "no answer obeyed the rules" if attempt.finite else "the state turned non-finite"
    return f"Puzzle {number}: NOT solved: {cause} by depth {attempt.depth:,}\n"


def generate(
    model: str,
    prompt: str,
    /,
    new_tokens: int = 64,
    depth: int | None = None,
    readout: Literal["mean", "last"] | None = None,
    burn_in: int | None = None,
    temperature: float = 0.0,
    top_k: int | None = None,
    seed: int = 0,
    config: loading.Config = (),
    device: loading.Device = "auto",
    precision: Literal["float32", "bfloat16", "float16", "float64"] = "float32",
) -> None:
    """Continue a text with a looped language model, and print the text with its continuation.

    Args:
        model: A Huginn, a retrofitted Llama or an ordinary decoder, as a folder or a name on the
            Hub; or the run of a tuned head. An ordinary decoder needs the layers to loop, such as
            --config 'layers=[2,4]' for layers 2 and 3.
        prompt: The text to continue.
        new_tokens: The most tokens to add. The model may end the text earlier.
        depth: Recurrent updates for each token; by default the model's own.
        readout: The logits to decode; by default those that the head was tuned on, or the mean.
        burn_in: Updates left out of the mean; by default as in tuning, or else 0.
        temperature: 0 takes the likeliest token. Above 0, tokens are sampled.
        top_k: Sample from only this many of the likeliest tokens.
        seed: Seeds the samples and the random start.
        precision: The dtype of the weights and of the arithmetic.
    """
    check_count("seed", seed, 0, 2**63 - 1)
    place = working_device(device)
    lm = load(
        model,
        device=place,
        dtype=loading.named_dtype(precision),
        config=loading.overrides_in(config),
    )
    if not isinstance(lm, generation.LanguageModel):
        raise InputError(f"{model}: is no language model; use imr-fast solve or imr-fast predict")
    tokenizer = lm.tokenizer
    (tokens,) = generation.generate(
        lm,
        [tokenizer(prompt)["input_ids"]],
        new_tokens=new_tokens,
        depth=depth,
        readout=readout,
        burn_in=burn_in,
        temperature=temperature,
        top_k=top_k,
        stop=[] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id],
        generator=torch.Generator().manual_seed(seed),
    )
    written = tokens[tokens != generation.PADDING].tolist()
    console.say(
        tokenizer.decode(written, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    )
