"""A user's own models and tasks. It uses only public names."""

from dataclasses import dataclass

import torch
from torch import nn

import imr_fast

TOKENS, WIDTH = 8, 32


def running_maxima(count, seed=0, length=10):
    x = torch.randint(TOKENS, (count, length), generator=torch.Generator().manual_seed(seed))
    return x, x.cummax(1).values


class Step(nn.Module):
    """Each position sees the one before it."""

    def __init__(self, dropout=0.0):
        super().__init__()
        layers = nn.Linear(3 * WIDTH, 64), nn.GELU(), nn.Dropout(dropout), nn.Linear(64, WIDTH)
        self.net = nn.Sequential(*layers, nn.LayerNorm(WIDTH))

    def forward(self, state, x):
        before = nn.functional.pad(state, (0, 0, 1, -1))
        return self.net(torch.cat([state, before, x], -1))


def module(dropout=0.0, **options):
    options = {"depth": 3, "grad_steps": 2, "start": torch.zeros_like, **options}
    head, encode = nn.Linear(WIDTH, TOKENS), nn.Embedding(TOKENS, WIDTH)
    return imr_fast.ImR(Step(dropout), head, encode=encode, **options)


@dataclass(frozen=True)
class Pair:
    fast: torch.Tensor
    slow: torch.Tensor


def busy_module():
    """A dict as input, a dataclass as state, and all else that could spoil a resumed run."""
    step, embedding, norm = Step(0.2), nn.Embedding(TOKENS, WIDTH), nn.BatchNorm1d(10)
    head, halt = nn.Linear(WIDTH, TOKENS, bias=False), nn.Linear(WIDTH, 1)
    head.weight = embedding.weight
    return imr_fast.ImR(
        lambda s, x: Pair(step(s.fast, x + s.slow), torch.lerp(s.slow, s.fast, 0.5)),
        lambda s: head(s.fast),
        encode=lambda x: norm(embedding(x["tokens"])) * x["scale"][:, None, None],
        start=lambda x: Pair(torch.randn_like(x), torch.zeros_like(x)),
        halt=lambda s: halt(s.fast.mean(1)),
        depth=3,
        grad_steps=2,
    )


class Jittered(torch.utils.data.Dataset):
    """With a random transform, as Datasets often have."""

    def __init__(self, count):
        self.x, self.y = running_maxima(count)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return {"tokens": self.x[index], "scale": 1 + torch.rand(()) / 10}, self.y[index]


class Relaxation(nn.Module):
    """A family as release 1 describes one: a Reasoner with its own Dynamics."""

    noise = 0.0

    def __init__(self):
        super().__init__()
        self.inject, self.mix, self.out = nn.Linear(2, 16), nn.Linear(16, 16), nn.Linear(16, 1)

    def bind(self, x, noise, backend):
        return _Relaxing(self, self.inject(x), noise)

    def predict(self, logits, x):
        return (logits[:, 0] > 0).long()


class _Relaxing(imr_fast.Dynamics):
    def __init__(self, model, injected, noise):
        self.model, self.injected, self.noise = model, injected, noise

    def start(self, state):
        return torch.zeros_like(self.injected) if state is None else state

    def substep(self, state, index):
        state = (0.5 * self.model.mix(state) + self.injected).tanh()
        return self.noise.add_to(state, index, self.backend)

    def observe(self, state):
        return self.model.out(state)


class Difference(imr_fast.Task):
    tolerance = 0.1

    def predict(self, logits, x):
        return logits[:, 0]

    def loss(self, logits, target, x):
        return (logits[:, 0] - target).square()

    def augment(self, x, target, rng):
        return (-x, -target) if rng.random() < 0.5 else (x, target)

    def groups(self, x, target):
        return {"sign": "=minus" if target < 0 else "plus"}

    def draw(self, axes, x, prediction, target):
        axes.bar([0, 1], [float(prediction), float(target)])


def differences(count, seed=0):
    x = torch.rand(count, 2, generator=torch.Generator().manual_seed(seed))
    return x, x[:, 0] - x[:, 1]
