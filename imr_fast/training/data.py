"""A run's data: its three splits, the order of its examples, and the slots of its batch.

All randomness is a function of the seed, the slot and a counter. So a run does not depend on how
its batch is split over processes and micro-batches, and resuming needs only the counters.
"""

import dataclasses
import enum
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from imr_fast import distributed
from imr_fast.core.model import Trainable, device_of, info_of
from imr_fast.core.noise import host_seeds, reseed, seeded
from imr_fast.core.task import Task, overrides
from imr_fast.core.tensors import (
    State,
    join_rows,
    map_named,
    map_tensors,
    named_leaves,
    select_rows,
    tensors_in,
    upload,
)
from imr_fast.data.dataset import DataSet, Part
from imr_fast.errors import InputError, naming
from imr_fast.evaluation.preflight import Compatible, check_values, check_whole
from imr_fast.tasks.builtin import RuledTask, distinct, signatures
from imr_fast.tasks.sources import load_data, splits_of
from imr_fast.training.config import SOURCES, Settings
from imr_fast.training.memory import check_room

HELD_OUT = 200  # the most examples that are held out for validation, unless a cap is set
STRETCH = 16  # the most updates between two reads by the host
QUEUE_BYTES = 2**29  # of examples on the device. Larger ones get a shorter stretch.
# Ends the name of validation data that could not be held out.
TRAINING_SAMPLE = " (training examples, since each puzzle needs its only one for its embedding)"


class Stream(enum.IntEnum):
    """The independent sequences of random numbers that a run's seed gives."""

    ORDER, EXAMPLE, ROLLOUT, HALTING, PROGRESSIVE, VALIDATION, MODULE = range(7)


# The splits


@dataclass(frozen=True)
class Sources:
    """Reads a run's splits, in the encoding of its model.

    Attributes:
        in_memory: The data that the call brought, by the name of its setting.
        model: None where a new model is to be built for the data.
        task: None where the data is to tell.
    """

    settings: Settings
    in_memory: Mapping[str, Any]
    model: Trainable | None
    task: Task | None

    def _source(self, split: str) -> Any:
        """Return the source of a split, or None if the run has none for it."""
        setting = SOURCES[split]
        source = self.in_memory.get(setting, getattr(self.settings, setting))
        if source is not None or "data" in self.in_memory:
            return source
        return self.settings.data if split in splits_of(self.settings.data) else None

    def _load(self, source: Any, split: str, cap: int | None) -> DataSet:
        sample = self.settings.sampling == "random"
        return load_data(source, split, cap, sample=sample, model=self.model, task=self.task)

    def train_and_validation(self, *, hold_out: bool = False) -> tuple[DataSet, DataSet]:
        """Return the training data, and the candidates for `validation_set`.

        Args:
            hold_out: Take those from the training data even where it has a validation split.
        """
        wanted = self.settings.train_examples
        cap = self.settings.validation_examples
        source = self._source("validation")
        if source is None or hold_out:
            most = cap or HELD_OUT
            data = self._load(self._source("train"), "train", wanted and wanted + most)
            return self._hold_out(data, wanted, most)

        train = self._load(self._source("train"), "train", wanted)
        puzzles = len(_only_part(train).bounds) - 1
        splits = splits_of(source) if isinstance(source, str) else ()
        if splits and "validation" not in splits:
            # Take more from a training pool, since the run's own puzzles may be among them.
            return train, self._load(source, "train", cap and cap + puzzles)
        return train, self._load(source, "validation", cap)

    def _hold_out(self, data: DataSet, wanted: int | None, most: int) -> tuple[DataSet, DataSet]:
        """Hold out a fifth of the puzzles, or more if training does not want them, up to `most`."""
        part = _only_part(data)
        count = len(part.bounds) - 1
        has_identifiers = data.puzzle_count > 1
        if has_identifiers:
            is_sampled = self.settings.sampling == "random"
            some = data.sampled(wanted) if is_sampled else data
            puzzles = some.parts[0].select_groups(np.arange(count)[:wanted])
            if puzzles.puzzles and puzzles.puzzles.places.any():
                kept, held = _hold_out_later_examples(puzzles, most)
                return some.with_parts(kept), some.with_parts(held)
        if count < 2:
            raise InputError(
                f"{data.name}: has too few puzzles to hold one out; give validation_data"
            )

        size = min(most, max(1, count // 5, count - (wanted or count)))
        order = np.random.default_rng(0).permutation(count)
        held_groups = order[:size]
        if has_identifiers and self._has_embeddings() and self.settings.sampling == "random":
            held_groups = order[~np.isin(order, _first_group_of_each_puzzle(part))][:size]
        kept_groups = order[~np.isin(order, held_groups)][:wanted]
        train = data.with_parts(part.select_groups(np.sort(kept_groups)))
        if len(held_groups):
            return train, data.with_parts(part.select_groups(held_groups))
        validation = data.with_parts(part.select_groups(kept_groups[:size]))
        name = f"{data.name}{TRAINING_SAMPLE}"
        note = f"Validation uses {name}; --validation-data names other data."
        return train, dataclasses.replace(validation, name=name).assuming(note)

    def _has_embeddings(self) -> bool:
        if self.model is None:
            return self.settings.model in ("trm", "hrm")
        return info_of(self.model).takes_puzzle_identifiers

    def validation_set(self, candidates: DataSet, train: DataSet, task: Task) -> DataSet:
        """Return one member of each group of `candidates`, without the training puzzles."""
        part = _only_part(candidates)
        part = part.select(part.bounds[:-1])
        count = len(part)
        # The caller's own examples are taken as they are.
        is_callers = bool({"data", "validation_data"} & self.in_memory.keys())
        if not (is_callers or candidates.name.endswith(TRAINING_SAMPLE)):
            ours = signatures(task, part)
            trained = signatures(task, distinct(task, train.parts[0]))
            if ours is not None and trained is not None:
                part = part.select(np.flatnonzero(~np.isin(ours, trained)))
        if not len(part):
            raise InputError(
                f"{candidates.name}: every validation puzzle is also a training puzzle"
            )
        data = candidates.with_parts(part)
        if len(part) < count and self.settings.validation_data is not None:
            data = data.assuming(
                f"{data.name}: {count - len(part):,} of {count:,} validation examples are also "
                "training examples, and are left out."
            )
        cap = self.settings.validation_examples
        return data.sampled(cap) if self.settings.sampling == "random" else data.first(cap)

    def test_set(self, validation: DataSet) -> DataSet | None:
        """Return the data of the final evaluation, or None if there is to be none."""
        source = self._source("test")
        if isinstance(source, str):
            splits_of(source)  # a wrong path is refused even if it will not be read
        if not self.settings.evaluate:
            return None
        if source is not None:
            return self._load(source, "test", self.settings.test_examples)
        name = f"{validation.name} (the validation data; no test split)"
        return dataclasses.replace(validation, name=name).sampled(self.settings.test_examples)


def _only_part(data: DataSet) -> Part:
    if len(data.parts) > 1:
        sizes = ", ".join(str(part.size) for part in data.parts)
        raise InputError(f"{data.name}: holds sizes {sizes}; to train, name the folder of one")
    return data.parts[0]


def _group_of_each_row(part: Part) -> np.ndarray:
    return np.arange(len(part.bounds) - 1).repeat(np.diff(part.bounds))


def _first_group_of_each_puzzle(part: Part) -> np.ndarray:
    """Return the groups that training must keep, so that every embedding has an example."""
    assert part.puzzles is not None
    _, rows = np.unique(part.puzzles.identifiers, return_index=True)
    return _group_of_each_row(part)[rows]


def _hold_out_later_examples(part: Part, most: int) -> tuple[Part, Part]:
    """Split off up to a fifth of the examples, with their augmentations.

    Each puzzle keeps its first example, since one that is held out whole would have no embedding.
    """
    assert part.puzzles is not None
    places = part.puzzles.places
    keys = _group_of_each_row(part) * (places.max() + 1) + places  # equal for augmentations
    _, examples = np.unique(keys, return_index=True)
    later = np.random.default_rng(0).permutation(examples[places[examples] > 0])
    held = later[: min(most, max(1, len(examples) // 5))]
    kept = np.flatnonzero(~np.isin(keys, keys[held]))
    return part.select(kept, kept.searchsorted(part.bounds)), part.select(held)


# The order of the examples


class Sampler:
    """The endless sequence of training examples: each epoch, one random member of each group."""

    def __init__(self, model: Trainable, train: Compatible, settings: Settings) -> None:
        self._model = model
        self._train = train
        self._part = train.data.parts[0]
        self._bounds = self._part.bounds
        self._seed = settings.seed
        self._augments = settings.augment and overrides(train.task, "augment")
        self._shapes: list[tuple[int, ...]] = []
        # A Dataset is never read whole, so classes that it gives as floats are checked when drawn.
        with seeded(0):
            is_float = self._part.labels is None and self._part.read([0])[1].is_floating_point()
        self._has_unseen_floats = is_float and train.classes is not None

    def draw(self, places: list[int]) -> tuple[Any, Tensor]:
        """Return the inputs and the targets at these places of the sequence."""
        groups = len(self._bounds) - 1
        rngs = [np.random.default_rng([self._seed, Stream.EXAMPLE, place]) for place in places]
        rows = []
        for place, rng in zip(places, rngs, strict=True):
            epoch, turn = divmod(place, groups)
            group = _shuffled(groups, self._seed, epoch)[turn]
            rows.append(rng.integers(self._bounds[group], self._bounds[group + 1]))

        task = self._train.task
        is_dataset = self._part.labels is None
        if is_dataset or (self._augments and not isinstance(task, RuledTask)):
            x, target = self._one_by_one(places, rows, rngs)
        else:
            x, target = self._part.batch(np.array(rows))
            if self._augments and isinstance(task, RuledTask):
                x, target = task.augment_all(x, target, rngs)
        with naming(self._train.data.name):
            check_values(self._model, x, target, self._train.classes)
            if self._has_unseen_floats:
                with seeded(0):
                    check_whole(self._part.read(rows)[1])
        return x, target

    def _one_by_one(
        self, places: list[int], rows: list[Any], rngs: list[np.random.Generator]
    ) -> tuple[Any, Tensor]:
        """Run a user's Dataset or augmentation, with the global random streams seeded for each."""
        seeds = host_seeds(self._seed, Stream.EXAMPLE, places).tolist()
        examples = []
        with seeded(0):
            for row, rng, seed in zip(rows, rngs, seeds, strict=True):
                reseed(seed)
                example = select_rows(self._part.batch([row]), 0)
                if self._augments:
                    example = self._train.task.augment(*example, rng)
                shapes = [tuple(each.shape) for each in tensors_in(example)]
                self._shapes = self._shapes or shapes
                if shapes != self._shapes:
                    raise InputError(
                        f"{self._train.data.name}: its examples differ in shape; pad them, with "
                        f"negative targets for the padding ({self._shapes} and {shapes})"
                    )
                examples.append(select_rows(example, None))
        return join_rows(examples)


@functools.lru_cache(maxsize=16)
def _shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, Stream.ORDER, epoch]).permutation(count)


# The batch


class Slots:
    """This process's places in the batch. Each holds an example, and the state that it carries.

    Slot s takes places s, s + batch, ... of the sampler's sequence. The host prefetches them into a
    ring on the device, where the slot's own counter picks the present one. A slot ends at most one
    example in an update, and a ring holds enough for two stretches of updates. All tensors change
    only in place, so that a CUDA graph can use them.

    Attributes:
        ids: (slots,) their places in the whole batch.
        stretch: The most updates that may run between two calls of `prefetch`.
        finished: (slots,) the examples that each has been through.
        known_finished: The same on the host, as it was last read.
        outer_steps: (slots,) the inner loops that each has run on its present example.
        state: The states that they carry, or None before the first update.
    """

    def __init__(self, model: Trainable, train: Compatible, settings: Settings) -> None:
        if settings.batch < distributed.world_size():
            raise InputError(f"a batch of {settings.batch} is too small for so many processes")
        device = device_of(model)
        shards = np.array_split(np.arange(settings.batch), distributed.world_size())
        self.ids = shards[distributed.rank()]
        sample = train.samples[0]
        slot_bytes = sum(part.nbytes for part in tensors_in((sample.x, sample.state)))
        check_room(f"a batch of {settings.batch:,}", 2 * slot_bytes * len(self), device, "--batch")
        self.finished = torch.zeros(len(self.ids), dtype=torch.int64, device=device)
        self.outer_steps = torch.zeros_like(self.finished)
        self.known_finished = np.zeros(len(self.ids), np.int64)
        self.state: State | None = None

        self._sampler = Sampler(model, train, settings)
        self._batch = settings.batch
        example = self._sampler.draw([0])
        batch_bytes = settings.batch * sum(part.nbytes for part in tensors_in(example))
        self.stretch = max(1, min(STRETCH, QUEUE_BYTES // (2 * batch_bytes)))
        rows = 2 * self.stretch * len(self.ids)
        self._rings = map_tensors(
            lambda part: part.new_zeros(rows, *part.shape[1:], device=device), example
        )
        self._numbers = torch.arange(len(self.ids), device=device)
        self._drawn = np.zeros(len(self.ids), np.int64)  # the turn after each one's newest example

    def __len__(self) -> int:
        return len(self.ids)

    def _ring_rows(self, turns: Any, slots: Any) -> Any:
        return turns % (2 * self.stretch) * len(self) + slots

    def prefetch(self, ahead: int) -> None:
        """Have `ahead` examples on the device for each slot, beyond those known to be finished."""
        first = np.maximum(self._drawn, self.known_finished)
        self._drawn = np.maximum(first, self.known_finished + ahead)
        slots, further = np.nonzero(np.arange(ahead) < (self._drawn - first)[:, None])
        if not len(slots):
            return
        turns = first[slots] + further
        drawn = self._sampler.draw((turns * self._batch + self.ids[slots]).tolist())
        rows = upload(self._ring_rows(turns, slots), self.finished.device)

        def put(ring: Tensor, new: Tensor) -> None:
            ring.index_copy_(0, rows, upload(new.to(ring.dtype), ring.device))

        map_tensors(put, self._rings, drawn)

    def examples(self, rows: slice = slice(None)) -> tuple[Any, Tensor]:
        """Return a copy of those slots' inputs and targets."""
        return select_rows(self._rings, self._ring_rows(self.finished[rows], self._numbers[rows]))

    def replace(self, done: Tensor) -> None:
        """Move the slots that are `done` on to their next example."""
        self.finished += done
        self.outer_steps.masked_fill_(done, 0)

    def state_dict(self) -> dict[str, Tensor]:
        """Return the counters and states of all processes' slots."""
        stored = {"finished": self.finished, "outer_steps": self.outer_steps}
        for path, part in named_leaves(self.state).items():
            if part is not None:
                stored[_state_key(path)] = part
        return join_rows(distributed.gather(map_tensors(Tensor.cpu, stored)))

    def load_state_dict(self, stored: dict[str, Tensor], like: State) -> None:
        """Take this process's rows of `stored`. `like` is any state of the model."""
        mine = select_rows(stored, self.ids)
        self.known_finished = mine["finished"].numpy()
        self.finished.copy_(mine.pop("finished"))
        self.outer_steps.copy_(mine.pop("outer_steps"))

        def stored_part(path: str, leaf: Tensor | None) -> Tensor | None:
            if leaf is None:
                return None
            if _state_key(path) not in mine:
                raise InputError(f"the run's states have no part {path!r}, and this model's do")
            return mine[_state_key(path)].to(self.finished.device)

        self.state = map_named(stored_part, like) if mine else None


def _state_key(path: str) -> str:
    return f"state{path or '.0'}"
