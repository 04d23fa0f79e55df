"""A small model, losses that people write, and seeded random ones."""

import copy
import random

import torch
import torch.nn.functional as F
from torch import nn

import shardwright as sw
from checks import assert_same, assert_same_gradients, may_gather

WIDTH, CLASSES = 6, 7


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 8), nn.Linear(8, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Tagger(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.blocks = nn.ModuleList(Residual() for _ in range(4))
        self.head = nn.Linear(WIDTH, CLASSES)

    def features(self, x):
        for block in self.blocks:
            x = block(x)
        return x

    def forward(self, x):
        return self.head(self.features(x))


class WithOwnLoss(Tagger):
    def __init__(self, loss_fn):
        super().__init__()
        self.loss_of = loss_fn

    def forward(self, x, **batch):
        logits = self.head(self.features(x))
        return {"loss": self.loss_of(logits, {"x": x, **batch}), "logits": logits}


def token_batch(rows=8, length=5, seed=0):
    generator = torch.Generator().manual_seed(seed)
    live = 1 + torch.arange(rows) * 3 % length
    mask = torch.arange(length) < live[:, None]
    labels = torch.randint(CLASSES, (rows, length), generator=generator)
    return {
        "x": torch.randn(rows, length, WIDTH, generator=generator),
        "labels": labels.masked_fill(~mask, -100),
        "mask": mask,
        "soft": torch.randn(rows, length, CLASSES, generator=generator).softmax(-1),
    }


def token_losses(logits, batch):
    return F.cross_entropy(logits.transpose(1, 2), batch["labels"], reduction="none")


def token_mean(logits, batch):
    return F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())


def preference(logits, batch):
    chosen, rejected = (-token_losses(logits, batch).sum(1)).chunk(2)
    return -F.logsigmoid(0.3 * (chosen - rejected)).mean()


def in_batch_negatives(logits, batch):
    first, second = F.normalize(logits[:, 0], dim=1), F.normalize(logits[:, 1], dim=1)
    return F.cross_entropy(first @ second.T / 0.1, torch.arange(len(first)))


def with_divergence(logits, batch):
    divergence = F.kl_div(logits.log_softmax(-1), batch["soft"], reduction="batchmean")
    return token_mean(logits, batch) + divergence


# The losses that are sums of terms for each row come first.
ROW_TERMS = {
    "token mean": token_mean,
    "mean square beside labels": lambda logits, batch: logits.square().mean(),
    "masked sum": lambda logits, batch: (
        (logits.square().sum(-1) * batch["mask"]).sum() / batch["mask"].sum()
    ),
    "summed cross-entropy": lambda logits, batch: F.cross_entropy(
        logits.flatten(0, 1), batch["labels"].flatten(), reduction="sum"
    ),
    "mean of row means": lambda logits, batch: (
        token_losses(logits, batch).sum(1) / batch["mask"].sum(1)
    ).mean(),
    "cross-entropy and KL": with_divergence,
}
JOINT = {
    "preference": preference,
    "in-batch negatives": in_batch_negatives,
    "root mean square": lambda logits, batch: logits.square().mean().sqrt(),
}


def check_loss(model, reference, batch, loss_fn, micro_batch=None, reference_loss=None):
    """Compares one step with one process's on the whole batch."""
    for network in (model, reference):
        network.zero_grad()
    with may_gather():
        loss = sw.forward_backward(model, batch, loss_fn, micro_batch)
    if loss_fn is None:
        expected = reference(**batch)["loss"]
    else:
        expected = (reference_loss or loss_fn)(reference(batch["x"]), batch)
    expected.backward()
    assert_same(loss, expected.detach())
    assert_same_gradients(model, reference)


def pair(reference, parallel, batch=None, **options):
    model = sw.parallelize(copy.deepcopy(reference), batch or token_batch(), parallel, **options)
    return model, reference


class RandomLoss:
    """Composes a loss from a seed. Its values are (rows, tokens, classes), or some of those."""

    def __init__(self, seed):
        self.seed = seed

    def __call__(self, logits, batch):
        return _Composer(random.Random(self.seed), logits, batch).number(2)


class _Composer:
    def __init__(self, generator, logits, batch):
        self.generator, self.logits, self.batch = generator, logits, batch
        self.mask = batch["labels"] != -100

    def choose(self, *makers):
        return self.generator.choice(makers)()

    def row_wise(self, value):
        return self.choose(
            lambda: value,
            value.tanh,
            value.sigmoid,
            lambda: F.softplus(value),
            lambda: 0.5 * value.tanh().square() - 1,
            lambda: value.clone().mul_(0.5).add_(1),
            lambda: value / len(value),
        )

    def tokens(self):
        """Returns a number for each token."""
        logits, labels = self.logits, self.batch["labels"]
        return self.choose(
            lambda: F.cross_entropy(logits.transpose(1, 2), labels, reduction="none"),
            lambda: logits.log_softmax(-1).gather(2, labels.clamp_min(0)[..., None]).squeeze(2),
            lambda: self.row_wise(logits).mean(-1),
            lambda: logits.logsumexp(-1),
            lambda: logits[..., 1] * logits[..., 2].tanh(),
        )

    def weights(self):
        mask = self.mask
        return self.choose(
            lambda: mask,
            lambda: mask / mask.sum(1, keepdim=True).clamp_min(1),
            lambda: mask.roll(1, 0),
            lambda: mask / (1 + mask.sum(0)),
            lambda: mask * torch.linspace(1, 2, len(mask))[:, None],
        )

    def rearranged(self, value):
        rows = len(value)
        order = self.generator.sample(range(rows), rows)
        start = self.generator.randrange(rows)
        return self.choose(
            lambda: value,
            lambda: value,
            lambda: value[start:],
            lambda: value[start::2],
            lambda: value[order],
            lambda: value - value.flip(0).tanh(),
            lambda: value * value.roll(1, 0).sigmoid(),
            lambda: value[: (rows + 1) // 2] - value[rows // 2 :].tanh(),
            lambda: torch.cat([value[start:], value[: start + 1].tanh()]),
            lambda: value.tanh() - value.mean(0),
            lambda: value.transpose(0, 1).reshape(-1, rows),
            lambda: value @ value.T.tanh() / value.shape[1],
            lambda: value.T.tanh() @ value / rows,
            lambda: value.cumsum(0) / rows,
        )

    def reduced(self, value):
        while value.dim():
            dim = self.generator.randrange(value.dim())
            name = self.generator.choice(["sum", "mean", "mean", "mean", "logsumexp", "all"])
            if name == "all":
                return value.mean()
            value = getattr(value, name)(dim) / (value.shape[dim] if name == "sum" else 1)
            value = self.row_wise(value) if value.dim() and self.generator.random() < 0.3 else value
        return value

    def masked_mean(self):
        weights, value = self.weights(), self.row_wise(self.tokens())
        return self.choose(
            lambda: (value * weights).sum() / (weights.sum() + 1e-3),
            lambda: value[self.mask | (self.mask.sum() == 0)].mean(),
            lambda: (value * weights).sum() / value.sigmoid().sum(),
            lambda: value.masked_fill(~self.mask, 0).sum(1).mean(),
        )

    def term(self):
        return self.choose(
            self.masked_mean,
            lambda: self.reduced(self.rearranged(self.row_wise(self.tokens()))),
            lambda: self.reduced(self.tokens() * self.weights()),
            lambda: self.reduced(self.row_wise(self.logits)),
            lambda: token_mean(self.logits, self.batch),
        )

    def number(self, depth):
        if depth == 0:
            return self.term()

        def inner():
            return self.number(depth - 1)

        return self.choose(
            self.term,
            self.term,
            lambda: inner() + 0.5 * inner(),
            lambda: 1 - inner(),
            lambda: sum([inner(), inner()]) / 3,
            lambda: inner() * inner().tanh(),
            lambda: inner() / (1 + inner().square()),
            lambda: (1 + inner().square()).sqrt(),
        )
