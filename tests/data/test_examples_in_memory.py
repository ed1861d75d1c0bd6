"""A caller's own examples: any lengths, any container, and one identity."""

import collections

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, TensorDataset

from imr_fast.data.dataset import DataSet, Dtypes, Part
from imr_fast.tasks.sources import load_data

SEQUENCES = [[3, 1], [4, 1, 5, 9], [2], [6, 5, 3]]
PAIRS = [(tokens, [token + 1 for token in tokens]) for tokens in SEQUENCES]
PADDED = [[3, 1, -1, -1], [4, 1, 5, 9], [2, -1, -1, -1], [6, 5, 3, -1]]


class Stream(IterableDataset):
    def __iter__(self):
        return (tuple(map(torch.tensor, pair)) for pair in PAIRS)


class Items(torch.utils.data.Dataset):
    def __len__(self):
        return len(PAIRS)

    def __getitem__(self, index):
        return tuple(np.array(each, np.uint8) for each in PAIRS[index])


def pad(pairs):
    columns = zip(*pairs, strict=True)
    return [torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, c)), True) for c in columns]


def only_part(data):
    (part,) = load_data(data, "test").parts
    return part


@pytest.mark.parametrize(
    "data",
    [
        PAIRS,
        (SEQUENCES, [target for _, target in PAIRS]),
        Items(),
        DataLoader(PAIRS, batch_size=3, shuffle=True, drop_last=True, collate_fn=pad),
        DataLoader(Stream(), batch_size=1),
    ],
    ids=["pairs", "lists", "Dataset", "DataLoader", "stream"],
)
def test_sequences_of_any_lengths_are_padded_in_their_order(data):
    part = only_part(data)
    x, target = part.batch(slice(None))
    assert x.tolist() == PADDED and torch.equal(target, (x + 1).where(x >= 0, -1))
    assert part.lengths.tolist() == [2, 4, 1, 3]
    assert load_data(data, "test").digest() == load_data(PAIRS, "test").digest()


def test_a_batch_is_cut_to_a_length_but_a_class_for_each_sequence_is_not():
    encoding = collections.UserDict(input_ids=SEQUENCES, extra=np.ones((4, 4)))
    part = only_part((encoding, [0, 1, 0, 1])).select(np.array([2, 0]))
    x, target = part.batch([0, 1], 2)
    assert x["input_ids"].tolist() == [[2, -1], [3, 1]] and x["extra"].shape == (2, 4)
    assert target.tolist() == [0, 0] and part.lengths.tolist() == [1, 2]


def test_two_pairs_are_two_examples():
    assert only_part(PAIRS[:2]).batch(slice(None))[0].tolist() == PADDED[:2]


def test_padding_is_never_a_real_valued_target():
    data = load_data([([1, 2], [-1, 1]), ([3], [-1]), ([4], [1])], "test")
    (part,) = data.with_dtypes(Dtypes(float_targets=True)).parts
    expected = torch.tensor([[-1, 1], [-1, torch.nan]])
    torch.testing.assert_close(part.batch([0, 1])[1], expected, equal_nan=True)


def test_a_loader_keeps_the_subset_of_its_sampler():
    items = TensorDataset(torch.arange(12).view(6, 2), torch.arange(6))
    part = only_part(DataLoader(items, batch_size=2, sampler=SubsetRandomSampler([4, 1, 2])))
    assert part.batch(slice(None))[1].tolist() == [1, 2, 4]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((SEQUENCES, [[1], [1, 2], [1], [1]]), "as long"),
        (([np.ones((2, 2)), np.ones((3, 3)), np.ones((3, 3))], [0, 1, 0]), "not only in length"),
        (([[1], [], [1]], [0, 1, 0]), "example 1 is empty"),
    ],
)
def test_what_cannot_be_padded_is_refused(data, message):
    with pytest.raises(ValueError, match=message):
        load_data(data, "test")


def test_a_cap_is_a_seeded_sample_of_whole_groups_and_is_said():
    values = np.arange(200)
    data = DataSet(
        "sorted", None, None, [Part(values[:, None], values, groups=np.arange(0, 201, 2))]
    )
    sample = data.sampled(20)
    kept = sample.parts[0].batch(slice(None))[1]
    assert torch.equal(kept[1::2], kept[::2] + 1) and kept.max() > 150 and kept.min() < 50
    assert sample.assumptions == ("sorted: a random sample of 40 of its 200 examples is used.",)
    assert sample.digest() == data.sampled(20).digest() != data.sampled(20, seed=1).digest()
    assert data.sampled(100).assumptions == ()
