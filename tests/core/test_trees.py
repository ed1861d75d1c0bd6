import collections
import weakref

import torch

from imr_fast.core.tensors import flatten_tree, map_tensors, tensors_in
from tests.outside import Pair

Point = collections.namedtuple("Point", "x y")


def test_every_kind_of_node_keeps_its_type():
    one = torch.ones(1)
    tree = {
        "a": Pair(one, [one, None]),
        "b": Point(one, "text"),
        "c": collections.OrderedDict(k=one),
    }
    two = 2 * one
    expected = {"a": Pair(two, [two, None]), "b": Point(two, "text"), "c": {"k": two}}
    doubled = map_tensors(torch.add, tree, dict(reversed(tree.items())))
    assert doubled == expected and list(map(type, doubled.values())) == list(
        map(type, tree.values())
    )
    assert tree["a"].fast is one and len(tensors_in(tree)) == 4


def test_a_flattened_tree_keeps_no_tensor_alive():
    leaves, rebuild = flatten_tree((Pair(torch.ones(1), torch.ones(1)), None))
    watch = weakref.ref(leaves[0])
    del leaves
    assert watch() is None and rebuild([1, 2, 3]) == (Pair(1, 2), 3)
