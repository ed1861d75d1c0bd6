"""A module owns all that its parts use, from construction."""

import collections
import copy
import functools
import gc
import pickle
import types
import weakref

import matplotlib.colors
import numpy as np
import pytest
import torch
from torch import nn

import imr_fast
from imr_fast.core.identity import model_identity
from tests import outside

X = torch.linspace(-1, 1, 12).view(3, 4)
LAYER = FEATURES = None  # each case that uses globals sets them


def apply(layer, features, state, x):
    return layer(state + x @ features).tanh()


def with_globals(state, x):
    return apply(LAYER, FEATURES, state, x)


class Holder:
    def __init__(self, layer, features):
        self.layer, self.features = layer, features

    def step(self, state, x):
        return apply(self.layer, self.features, state, x)

    __call__ = step


class Unregistered(nn.Module):
    def __init__(self, layer, features):
        super().__init__()
        self.layers, self.features = [layer], features

    def forward(self, state, x):
        return apply(self.layers[0], self.features, state, x)


class ReadsGlobals(nn.Module):
    def forward(self, state, x):
        return apply(LAYER, FEATURES, state, x)


def through_globals(step):
    def build(layer, features):
        globals().update(LAYER=layer, FEATURES=features)
        return step()

    return build


def nested(layer, features):
    def inner(state, x):
        return apply(layer, features, state, x)

    return lambda s, x: inner(s, x)


def in_containers(layer, features):
    held = {"layers": [(layer,)], "more": types.SimpleNamespace(features=features)}
    return lambda s, x: apply(held["layers"][0][0], held["more"].features, s, x)


WAYS = {
    "closure": lambda layer, features: lambda s, x: apply(layer, features, s, x),
    "nested": nested,
    "defaults": lambda layer, features: lambda s, x, a=layer, *, b=features: apply(a, b, s, x),
    "partial": lambda layer, features: functools.partial(apply, layer, features),
    "containers": in_containers,
    "method": lambda layer, features: Holder(layer, features).step,
    "object": Holder,
    "attributes": Unregistered,
    "decorated": lambda *held: torch.enable_grad()(nested(*held)),
    "globals": through_globals(lambda: with_globals),
    "globals of a module": through_globals(ReadsGlobals),
}
every_way = pytest.mark.parametrize("way", WAYS)


def build(way):
    layer = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5))
    step = WAYS[way](layer, torch.randn(4, 4))
    return imr_fast.ImR(step, nn.Linear(4, 2), start=torch.zeros_like, depth=3), layer


def logits(module, x=X):
    return module.eval()(x).mean_logits


@every_way
def test_parameters_eval_and_double_reach_what_a_part_uses(way):
    module, layer = build(way)
    assert set(layer.parameters()) < set(module.parameters()) and len(module.state_dict()) == 5
    single = logits(module)
    assert not layer.training and torch.equal(single, logits(module))
    torch.testing.assert_close(logits(module.double(), X.double()).float(), single)
    assert all(tensor.is_meta for tensor in module.to("meta").state_dict().values())
    assert module(X.double().to("meta"), grad_steps=None).mean_logits.is_meta


@every_way
@pytest.mark.parametrize("how", ["save", "state_dict", "assign"])
def test_a_fresh_module_gets_all_of_a_saved_one(way, how):
    module, _ = build(way)
    expected, weights = logits(module), copy.deepcopy(module.state_dict())
    imr_fast.save(module, "saved")
    fresh, _ = build(way)
    assert not torch.equal(logits(fresh), expected)
    if how == "save":
        imr_fast.load("saved", model=fresh)
    else:
        fresh.load_state_dict(weights, assign=how == "assign")
    assert torch.equal(logits(fresh), expected)


@every_way
def test_a_deep_copy_shares_nothing(way):
    module, _ = build(way)
    expected, twin = logits(module), copy.deepcopy(module)
    assert twin.state_dict().keys() == module.state_dict().keys()
    for tensor in module.state_dict().values():
        tensor.zero_()
    assert torch.equal(logits(twin), expected) and not logits(module).any()
    logits(twin).sum().backward()
    assert all(weight.grad is not None for weight in twin.parameters())
    assert all(weight.grad is None for weight in module.parameters())


@pytest.mark.parametrize("holder", [list, tuple, collections.deque, functools.partial])
def test_a_deep_copy_has_its_own_closures_wherever_they_lie(holder):
    gain = torch.ones(4)

    def scale(x):
        return gain * x

    class Step:
        offset = torch.ones(4)

        def __init__(self):
            self.calls = collections.Counter(made=1)
            self.held = holder(scale if holder is functools.partial else [scale])

        def __call__(self, state, x):
            return (self.held if callable(self.held) else self.held[0])(x) + self.offset

    module = imr_fast.ImR(Step(), torch.clone, start=torch.zeros_like, depth=1)
    twin = copy.deepcopy(module)
    gain.zero_(), Step.offset.zero_()
    assert torch.equal(logits(twin), X + 1) and not logits(module).any()
    assert twin.step.calls == {"made": 1}


def test_fixed_random_features_survive_training_and_loading():
    def model():
        features, mix = torch.randn(outside.TOKENS, 8), nn.Linear(8, 8)
        parts = {"encode": lambda x: features[x], "start": torch.zeros_like}
        return imr_fast.ImR(lambda s, e: (mix(s) + e).tanh(), nn.Linear(8, 8), depth=2, **parts)

    x, _ = outside.running_maxima(20)
    run = imr_fast.run_training(model=model(), data=(x, x), steps=2, batch=4, evaluate=False)
    loaded = imr_fast.load(run.folder, model=model())
    assert torch.equal(logits(loaded, x), logits(run.model, x))


def test_keys_are_those_that_release_2_stored():
    a, b, c, d = (nn.Linear(1, 1, bias=False) for _ in range(4))
    gain, layers = nn.Parameter(torch.ones(1)), {"first": 2, "second": [b, c]}
    module = imr_fast.ImR(
        lambda s, x: gain * layers["second"][0](a(s)),
        functools.partial(lambda layer, s: layer(s), d),
        encode=lambda x: a(x),
        halt=nn.Linear(1, 1, bias=False).forward,
    )
    names = ("encode_a", "step_layers_1", "step_layers_2", "head_args_0", "halt_self")
    assert list(module.state_dict()) == ["step_gain", *(f"{name}.weight" for name in names)]


def test_a_variable_that_is_assigned_after_construction():
    module = imr_fast.ImR(lambda s, x: layer(s + x), torch.clone)
    layer = nn.Linear(4, 4)
    assert list(module.parameters()) == list(layer.parameters())


def test_a_replaced_part_takes_its_weights_with_it():
    module, layer = build("closure")
    logits(module)
    module.step = WAYS["nested"](nn.Linear(4, 4), torch.eye(4))
    assert set(layer.parameters()).isdisjoint(module.parameters())
    assert torch.equal(module.state_dict()["step_inner_features"], torch.eye(4))


def test_a_cache_that_a_step_fills_is_not_saved():
    def model():
        cache = {}
        step = lambda s, x: s + cache.setdefault(len(x), torch.ones_like(x))  # noqa: E731
        return imr_fast.ImR(step, nn.Linear(4, 2), start=torch.zeros_like)

    used = model()
    expected = logits(used)
    imr_fast.save(used, "saved")
    assert torch.equal(logits(imr_fast.load("saved", model=model())), expected)


class Container(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.loop = imr_fast.ImR(self.step, nn.Linear(4, 2), start=torch.zeros_like)

    def step(self, state, x):
        return self.layer(state + x).tanh()


@pytest.mark.parametrize("first", [repr, nn.Module.state_dict, nn.Module.double, copy.deepcopy])
def test_a_step_may_be_a_method_of_the_module_that_contains_it(first):
    net = Container()
    first(net)
    keys = ["layer.weight", "layer.bias", "loop.head.weight", "loop.head.bias"]
    assert list(net.float().state_dict()) == keys
    twin = copy.deepcopy(net)
    assert torch.equal(logits(twin.loop), logits(net.loop))
    twin.layer.weight.data.zero_()
    assert not torch.equal(logits(twin.loop), logits(net.loop))
    with pytest.raises(ValueError, match="step_self, which is the module that contains it"):
        imr_fast.save(net.loop, "saved")


@pytest.mark.parametrize(
    ("features", "kind"),
    [(np.eye(4, dtype=np.float32), "NumPy"), (2 * torch.eye(4, requires_grad=True), "computed")],
)
def test_what_cannot_be_saved_is_refused_by_name(features, kind):
    module = imr_fast.ImR(lambda s, x: s + x @ torch.as_tensor(features), nn.Linear(4, 2))
    module(X, X)
    with pytest.raises(ValueError, match=f"step_features, which is a .*{kind}"):
        imr_fast.save(module, "saved")


def test_what_a_copy_or_a_pickle_would_share_is_refused_by_name():
    module, _ = build("globals")
    with pytest.raises(ValueError, match="step_LAYER"):
        pickle.dumps(module)
    layer = nn.Linear(4, 4)
    cached = functools.cache(lambda: layer)
    with pytest.raises(ValueError, match="share step_cached_layer"):
        copy.deepcopy(imr_fast.ImR(lambda s, x: cached()(s), torch.clone))


def test_a_pickle_keeps_its_plain_tensors_joined():
    module, _ = build("attributes")
    twin = pickle.loads(pickle.dumps(module)).double()
    torch.testing.assert_close(logits(twin, X.double()).float(), logits(module))


def test_a_weight_that_the_closure_would_not_see_is_refused():
    gain = nn.Parameter(torch.ones(1))
    module = imr_fast.ImR(lambda s, x: gain * s, torch.clone)
    with pytest.raises(ValueError, match="step_gain was replaced"):
        torch.func.functional_call(module, {"step_gain": torch.zeros(1)}, (X, X))


def test_a_reasoner_of_ones_own_saves_its_plain_tensors():
    def model():
        reasoner = outside.Relaxation()
        reasoner.features = torch.randn(2)
        return reasoner

    saved = model()
    imr_fast.save(saved, "saved")
    assert torch.equal(imr_fast.load("saved", model=model()).features, saved.features)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "wrap",
    [torch.jit.script, nn.utils.weight_norm, functools.partial(torch.compile, backend="eager")],
)
def test_a_wrapped_layer_brings_nothing_but_its_weights(wrap):
    layer = wrap(nn.Linear(4, 4))
    module = imr_fast.ImR(lambda s, x: layer(s + x), torch.clone, start=torch.zeros_like)
    assert list(module.state_dict()) == [f"step_layer.{key}" for key in layer.state_dict()]
    imr_fast.save(module, "saved")


def test_an_installed_librarys_globals_are_not_the_models():
    module = imr_fast.ImR(lambda s, x: s + matplotlib.colors.to_rgb("red")[0], torch.clone)
    imr_fast.save(module, "saved")
    assert not module.state_dict()


@pytest.mark.parametrize("features", [torch.eye(4).to_sparse(), torch.eye(4).to(torch.complex128)])
def test_a_tensor_that_no_checkpoint_can_hold_is_refused_by_name(features):
    module = imr_fast.ImR(lambda s, x: features @ s, torch.clone)
    with pytest.raises(ValueError, match=r"step_features, which is a (sparse|complex128)"):
        imr_fast.save(module, "saved")


def test_an_expanded_tensor_can_be_loaded():
    def model():
        shift = torch.randn(4).expand(3, 4)
        return imr_fast.ImR(lambda s, x: s + shift, torch.clone, start=torch.zeros_like)

    saved = model()
    imr_fast.save(saved, "saved")
    assert torch.equal(logits(imr_fast.load("saved", model=model())), logits(saved))


# Tensors that appear while the module runs


class Lazy(nn.Module):
    def __init__(self, make):
        super().__init__()
        self.make, self.size, self.matrix = make, 0, torch.empty(0)

    def forward(self, state, x):
        if self.size < x.shape[1]:
            self.size, self.matrix = x.shape[1], self.make(x.shape[1])
        self.newest = nn.functional.dropout(state, 0.5)
        return (state + x @ self.matrix).tanh()


def in_a_dict(make):
    made = {"by size": {}}

    def step(state, x):
        if 4 not in made["by size"]:
            made["by size"][4] = make(4)
        return state + x @ made["by size"][4] + torch.rand_like(state).floor()

    return step


def in_a_variable(make):
    matrix = None

    def step(state, x):
        nonlocal matrix
        matrix = make(4) if matrix is None else matrix
        return state + x @ matrix

    return step


def in_a_cached_function(make):
    matrix = functools.cache(make)
    return lambda s, x: s + x @ matrix(4)


every_lazy_way = pytest.mark.parametrize(
    "way", [Lazy, in_a_dict, in_a_variable, in_a_cached_function]
)


def around(step):
    return imr_fast.ImR(step, nn.Linear(4, 2), start=torch.zeros_like, depth=2)


def reloaded(module, fresh):
    imr_fast.save(module, "saved")
    return imr_fast.load("saved", model=fresh)


@every_lazy_way
def test_features_that_are_drawn_at_the_first_call_are_refused_by_name(way):
    module = around(way(lambda n: torch.randn(n, n)))
    expected = logits(module)
    for model in (copy.deepcopy(module), module):
        with pytest.raises(ValueError, match=r"step_ma(trix|de_0).* after the first call"):
            imr_fast.save(model, "saved")
    assert torch.equal(logits(module), expected)


def test_training_refuses_such_features():
    module, data = around(Lazy(lambda n: torch.randn(n, n))), (X, torch.tensor([0, 1, 0]))
    with pytest.raises(ValueError, match="step_matrix"):
        imr_fast.run_training(model=module, data=data, validation_data=data, steps=1)


@every_lazy_way
def test_a_mask_that_is_built_at_the_first_call_is_a_cache(way):
    module, fresh = (around(way(lambda n: torch.ones(n, n).tril())) for _ in range(2))
    expected = logits(module)
    assert torch.equal(logits(reloaded(module, fresh)), expected)


def test_filling_a_cache_makes_no_other_model():
    module = around(Lazy(torch.eye))
    before = model_identity(module)
    logits(module)
    assert model_identity(module) == before
    module.step.gain = 2
    assert model_identity(module) != before


def test_one_modules_cache_may_be_anothers_features():
    first = around(Lazy(torch.eye))
    logits(first)
    imr_fast.save(first, "saved")
    features = first.step.matrix
    assert "step_features" in around(lambda s, x: s + x @ features).state_dict()


def test_a_new_head_leaves_a_cache_a_cache():
    module = around(in_a_dict(torch.eye))
    logits(module)
    module.head = nn.Linear(4, 2)
    assert list(module.state_dict()) == ["head.weight", "head.bias"]


def test_a_module_that_has_run_is_freed_at_once():
    module = around(Lazy(torch.eye))
    gc.disable()
    try:
        module(X, grad_steps=None)
        reference = weakref.ref(module.head.weight)
        del module
        assert reference() is None
    finally:
        gc.enable()


def test_a_cache_that_two_modules_share_belongs_to_neither():
    step = in_a_dict(torch.eye)
    module = around(step)
    expected = logits(module)
    imr_fast.save(module, "saved")
    assert torch.equal(logits(imr_fast.load("saved", model=around(step))), expected)


def test_a_reasoner_of_ones_own_may_have_a_cache():
    class Caching(outside.Relaxation):
        def bind(self, x, noise, backend):
            self.ones = torch.ones_like(x)
            return super().bind(x * self.ones, noise, backend)

    model = Caching()
    imr_fast.rollout(model, X[:, :2], depth=1)
    assert reloaded(model, Caching()).state_dict().keys() == Caching().state_dict().keys()


# What a part can reach, but does not use


def test_data_that_lies_beside_the_model_is_not_owned():
    inputs, labels = torch.zeros(100, 4), np.zeros((100, 4))

    class Experiment:
        def __init__(self):
            self.inputs, self.labels = torch.zeros(100, 4), np.zeros(100)
            self.features = torch.randn(4, 4)

        def step(self, state, x):
            return state + x @ self.features / inputs.shape[1] / len(labels)

        def plot(self):
            return self.inputs, self.labels, inputs

    module = around(Experiment().step)
    imr_fast.save(module, "saved")
    assert list(module.state_dict()) == ["step_self_features", "head.weight", "head.bias"]


class Indexed(Holder):
    def __getitem__(self, index):
        return self.features


def with_a_hook(features):
    layer = nn.Identity()
    layer.register_forward_hook(lambda module, arguments, result: result @ features)
    return lambda s, x: s + layer(x)


def by_index(features):
    held = Indexed(None, features)
    return lambda s, x: s + x @ held[0]


def by_reflection(features):
    held = Holder(None, features)
    return lambda s, x: s + x @ [*vars(held).values()][1]


@pytest.mark.parametrize("way", [with_a_hook, by_index, by_reflection])
def test_a_tensor_that_is_used_indirectly_is_saved(way):
    module, fresh = (around(way(torch.randn(4, 4))) for _ in range(2))
    assert torch.equal(logits(reloaded(module, fresh)), logits(module))
