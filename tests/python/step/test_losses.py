"""Any loss gives one process's result, in as few passes as it allows."""

import collections
import copy
import itertools
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import shardwright as sw
from checks import assert_same, assert_same_gradients, may_gather
from losses import (
    CLASSES,
    JOINT,
    ROW_TERMS,
    RandomLoss,
    Tagger,
    WithOwnLoss,
    check_loss,
    in_batch_negatives,
    pair,
    preference,
    token_batch,
    token_losses,
    token_mean,
)
from ranks import on_ranks
from shardwright._model.loss_facts import LossKind
from shardwright._tensor.nested import tensors_in
from training import settings

LAYOUTS = ["dp=2", "fsdp=2", "tp=2", "pp=2"]


def kind_of(model):
    return sw.plan_of(model).loss.kind


def count_rows_run(model):
    """Returns a list that gets the rows of each call of the head."""
    rows = []
    model.head.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    return rows


@pytest.mark.sweep(2)
@pytest.mark.parametrize("parallel", LAYOUTS)
@on_ranks(2)
def test_the_losses_that_people_write(parallel):
    model, reference = pair(Tagger(), parallel)
    for losses, kind in ((ROW_TERMS, LossKind.ROW_TERMS), (JOINT, LossKind.JOINT)):
        for name, loss_fn in losses.items():
            for micro_batch in (None, 3, 3, 1):
                check_loss(model, reference, token_batch(), loss_fn, micro_batch)
            assert kind_of(model) is kind, name


@pytest.mark.sweep(2)
@pytest.mark.parametrize("parallel", LAYOUTS)
@on_ranks(2)
def test_a_models_own_loss(parallel):
    for losses, kind in ((ROW_TERMS, LossKind.ROW_TERMS), (JOINT, LossKind.JOINT)):
        for name, loss_fn in losses.items():
            model, reference = pair(WithOwnLoss(loss_fn), parallel)
            for micro_batch in (None, 3):
                check_loss(model, reference, token_batch(), None, micro_batch)
            assert kind_of(model) is kind, name


def _pooled(logits):
    return logits.mean(1)


def _in_place(logits, batch):
    labels = batch["labels"].clone()
    labels[:, 0] = -100
    labels[labels == 2] = -100
    total = torch.zeros(())
    total += F.cross_entropy((logits / 2).transpose(1, 2), labels)
    total *= 3
    return total


def _picked(logits, batch):
    flat, labels = logits.log_softmax(-1).flatten(0, 1), batch["labels"].flatten().clamp_min(0)
    return -flat[torch.arange(len(flat)), labels].mean()


def _counted_classes(logits, batch):
    probabilities = logits.softmax(-1).flatten(0, 1)
    chosen = probabilities.argmax(-1)
    counts = torch.zeros(CLASSES).scatter_add_(0, chosen, batch["mask"].flatten().float())
    return (counts / counts.sum() * probabilities.mean(0)).sum()


def _without_diagonal(logits, batch):
    similarity = _pooled(logits) @ _pooled(logits).T
    similarity.fill_diagonal_(-1e4)
    similarity[:, 0] *= 2
    return similarity.logsumexp(1).mean()


def _with_unused_metric(logits, batch):
    _ = (logits.max() - logits.argmax(-1).float().std()) * torch.rand_like(logits)
    return token_mean(logits, batch)


def _centered_without_gradient(logits, batch):
    with torch.no_grad():
        center = _pooled(logits).median(0).values
    return (_pooled(logits) - center).square().mean()


def _dice(logits, batch):
    hits = F.one_hot(batch["labels"].clamp_min(0), CLASSES) * batch["mask"][..., None]
    shares = logits.softmax(-1)
    return 1 - (2 * (shares * hits).sum((0, 1)) / (shares + hits).sum((0, 1))).mean()


class _Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, value):
        return value.view_as(value)

    @staticmethod
    def backward(context, gradient):
        return -gradient


def _hooked(logits, batch):
    logits.register_hook(lambda gradient: 2 * gradient)
    return token_mean(logits, batch)


def _written_without_gradient(logits, batch):
    scaled = 2 * logits
    with torch.no_grad():
        scaled.clamp_(-1, 1)
    return scaled.square().mean()


def _guarded(logits, batch):
    total = torch.zeros(())
    total += token_mean(logits, batch)
    return total if total.requires_grad and total.grad_fn is not None else 0 * logits.sum()


def _written_copy(logits, batch):
    transposed = 2 * logits.transpose(1, 2)
    transposed.contiguous().mul_(3)
    return transposed.square().mean()


CLASS_WEIGHTS = torch.linspace(0.5, 2, CLASSES)
ODD_LOSSES = {
    LossKind.ROW_TERMS: {
        "in place": _in_place,
        "picked": _picked,
        "cosine": lambda logits, batch: F.cosine_similarity(logits, batch["soft"], -1).mean(),
        "written without gradient": _written_without_gradient,
        "guarded": _guarded,
        "written copy": _written_copy,
        "unused metric": _with_unused_metric,
        "by length": lambda logits, batch: logits.sum() / len(logits) / logits.numel(),
        "selected": lambda logits, batch: logits[batch["mask"]].square().mean(),
        "one half": lambda logits, batch: logits[len(logits) // 2 :].square().mean(),
        "rolled labels": lambda logits, batch: token_mean(
            logits, {"labels": batch["labels"].roll(1, 0)}
        ),
        "class weights": lambda logits, batch: F.cross_entropy(
            logits.transpose(1, 2), batch["labels"], CLASS_WEIGHTS, label_smoothing=0.1
        ),
        "soft targets": lambda logits, batch: F.cross_entropy(
            logits.flatten(0, 1), batch["soft"].flatten(0, 1)
        ),
        "read count": lambda logits, batch: logits.sum() / batch["mask"].sum().item(),
        "tokens first": lambda logits, batch: logits.transpose(0, 1).reshape(-1, CLASSES).mean(),
    },
    LossKind.JOINT: {
        "counted classes": _counted_classes,
        "without diagonal": _without_diagonal,
        "centered": _centered_without_gradient,
        "dice": _dice,
        "complex": lambda logits, batch: torch.fft.fft(_pooled(logits)).mean(0).abs().sum(),
        "worst row": lambda logits, batch: token_losses(logits, batch).sum(1).max(),
        "neighbours": lambda logits, batch: (logits[::2] * logits[1::2]).mean(),
        "row by row": lambda logits, batch: sum(row.square().mean() for row in _pooled(logits)),
    },
    LossKind.OPAQUE: {
        "branch": lambda logits, batch: logits.mean() * (2 if logits.sum() > 0 else 3),
        "function": lambda logits, batch: _Reversed.apply(logits).square().mean(),
        "hook": _hooked,
        "positive": lambda logits, batch: logits[logits > 0].mean(),
        "numpy": lambda logits, batch: logits.square().mean() / logits.detach().numpy().std(),
    },
}


@pytest.mark.sweep(2)
@pytest.mark.parametrize("parallel", ["dp=2", "tp=2", "pp=2"])
@on_ranks(2)
def test_what_else_a_loss_may_do(parallel):
    model, reference = pair(Tagger(), parallel)
    for kind, losses in ODD_LOSSES.items():
        for name, loss_fn in losses.items():
            for micro_batch in (3, None):
                check_loss(model, reference, token_batch(), loss_fn, micro_batch)
            assert kind_of(model) is kind, (name, sw.plan_of(model).loss)


@pytest.mark.parametrize("parallel", LAYOUTS)
@on_ranks(2)
def test_random_losses(parallel):
    model, reference = pair(Tagger(), parallel)
    first = 30 * LAYOUTS.index(parallel)
    for seed in range(first, first + 30):
        # A class of its own keeps it from starting with the last one's method.
        loss_fn = type("Loss", (RandomLoss,), {})(seed)
        batch = token_batch(1 + seed % 9, seed=seed)
        check_loss(model, reference, batch, loss_fn, [None, 1, 2, 3][seed % 4])
        assert kind_of(model) is not LossKind.OPAQUE, (seed, sw.plan_of(model).loss)


@on_ranks(2)
def test_a_sum_takes_one_pass_and_a_joint_loss_two_only_in_micro_batches():
    model, reference = pair(Tagger(), "dp=2")
    rows = count_rows_run(model)
    for loss_fn, micro_batch, expected in (
        *((loss_fn, 3, [3, 1]) for loss_fn in ROW_TERMS.values()),
        (preference, None, [8]),
        (preference, 3, [3, 1, 3, 1]),
    ):
        for _ in range(2):
            rows.clear()
            check_loss(model, reference, token_batch(), loss_fn, micro_batch)
        assert rows == expected


@pytest.mark.parametrize("parallel", ["dp=2", "pp=2"])
@on_ranks(2)
def test_the_plan_says_which_case_applies(parallel):
    texts = {
        token_mean: "a weighted sum of terms for each row",
        preference: "one more forward pass, and 4 bytes kept for each row",
        ODD_LOSSES[LossKind.OPAQUE]["branch"]: "reads a value on the host",
    }
    for loss_fn, text in texts.items():
        model, reference = pair(Tagger(), parallel, loss_fn=loss_fn, micro_batch=2)
        assert text in str(sw.plan_of(model))
        batch = token_batch()
        loss = sw.forward_backward(model, batch)
        assert_same(loss, loss_fn(reference(batch["x"]), batch).detach())
        assert text in str(sw.plan_of(model))


class _SavedBytes:
    """Counts the most that autograd holds at a time."""

    def __init__(self):
        self.now = self.most = 0

    def pack(self, tensor):
        size, holder = tensor.nbytes * (not tensor.is_meta), _Holder(tensor.detach())
        self.now += size
        self.most = max(self.most, self.now)
        weakref.finalize(holder, self.free, size)
        return holder

    def free(self, size):
        self.now -= size


class _Holder:
    def __init__(self, tensor):
        self.tensor = tensor


@on_ranks(1)
def test_a_contrastive_loss_in_16_micro_batches_holds_the_activations_of_one():
    batch = token_batch(32, 200)
    model, reference = pair(Tagger(), "dp=1", batch)
    peaks = []
    for own, micro_batch in (
        ({name: value[:2] for name, value in batch.items()}, None),
        (batch, 2),
    ):
        check_loss(model, reference, own, in_batch_negatives, micro_batch)
        saved = _SavedBytes()
        with torch.autograd.graph.saved_tensors_hooks(saved.pack, lambda holder: holder.tensor):
            sw.forward_backward(model, own, in_batch_negatives, micro_batch)
        peaks.append(saved.most)
    assert peaks[1] < 1.1 * peaks[0]


class _LargestResult(TorchDispatchMode):
    most = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **(keywords or {}))
        sizes = (
            tensor.numel()
            for tensor in tensors_in(result)
            if not tensor.is_meta and CLASSES in tensor.shape
        )
        self.most = max([self.most, *sizes])
        return result


def _sliced_preference(logits, batch):
    half = len(logits) // 2
    chosen, rejected = (
        -token_losses(logits[part], {"labels": batch["labels"][part]}).sum(1)
        for part in (slice(half), slice(half, None))
    )
    return -F.logsigmoid(chosen - rejected).mean()


@pytest.mark.parametrize("is_sliced_first", [False, True])
@on_ranks(2)
def test_a_preference_loss_in_a_pipeline_never_holds_all_logits(is_sliced_first):
    loss_fn = _sliced_preference if is_sliced_first else preference
    batch = {name: value for name, value in token_batch(16, 40).items() if name != "soft"}
    model, reference = pair(Tagger(), "pp=2", batch)
    with _LargestResult() as largest:
        sw.forward_backward(model, batch, loss_fn, 2)
    assert largest.most <= 2 * 40 * CLASSES
    assert (largest.most > 40 * CLASSES) == (dist.get_rank() == 1)
    check_loss(model, reference, batch, loss_fn, 2)


@pytest.mark.parametrize("parallel", LAYOUTS)
@on_ranks(2)
def test_a_loss_that_logs_or_counts_is_called_once_with_the_whole_batch(parallel):
    model, reference = pair(Tagger(), parallel)
    kept, read, steps = [], [], 0

    def keeping(logits, batch):
        kept.append((loss := token_mean(logits, batch)).detach())
        return loss

    def reading(logits, batch):
        loss = token_mean(logits, batch)
        if dist.get_rank() == 0:
            read.append(loss.item())
        return loss

    def counting(logits, batch):
        nonlocal steps
        steps += 1
        return steps * token_mean(logits, batch)

    batch = token_batch()
    expected = token_mean(reference(batch["x"]), batch).detach()
    for step in (1, 2):
        check_loss(model, reference, batch, keeping, 3, token_mean)
        assert_same(torch.stack(kept), expected.expand(step))
        assert_same(sw.forward_backward(model, batch, counting, 3), step * expected)
        # Only the last stage runs a loss that can be followed.
        if parallel != "pp=2":
            check_loss(model, reference, batch, reading, 3, token_mean)
            assert read == pytest.approx([expected.item()] * step * (dist.get_rank() == 0))


class _Centered(nn.Module):
    """Keeps a moving average, and a count of its calls."""

    def __init__(self, in_place):
        super().__init__()
        self.register_buffer("center", torch.zeros(CLASSES))
        self.in_place, self.count, self.log = in_place, 0, collections.deque(maxlen=2)

    def forward(self, logits, batch):
        self.count += 1
        loss = self.count * (logits - self.center.clone()).square().mean()
        self.log.append(loss.detach())
        mean = batch["soft"].mean((0, 1))
        self.center = (self.center.lerp_ if self.in_place else self.center.lerp)(mean, 0.5)
        return loss


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("parallel", ["dp=2", "pp=2"])
@on_ranks(2)
def test_a_loss_with_state_advances_once_in_a_step(parallel, in_place):
    model, reference = pair(Tagger(), parallel)
    ours, theirs = _Centered(in_place), _Centered(in_place)
    for seed in range(3):
        check_loss(model, reference, token_batch(seed=seed), lambda *both: ours(*both), 3, theirs)
    assert ours.count == 3
    assert_same(ours.center, theirs.center)
    assert_same(sum(ours.log), sum(theirs.log))


@on_ranks(2)
def test_a_loss_whose_numbers_come_from_hidden_state_is_refused():
    model, _ = pair(Tagger(), "dp=2")
    factors = itertools.count(1)
    with pytest.raises(RuntimeError, match="other numbers each time"):
        sw.forward_backward(model, token_batch(), lambda logits, _: next(factors) * logits.sum(), 2)
    assert all(parameter.grad is None for parameter in model.parameters())


class _Scaling(Tagger):
    def forward(self, x, **batch):
        x /= 2
        return {"loss": F.mse_loss(self.features(x), x)}


@on_ranks(2)
def test_a_model_that_writes_to_its_batch_does_so_once():
    model, reference = pair(_Scaling(), "dp=2")
    for _ in range(2):
        loss = sw.forward_backward(model, token_batch(), micro_batch=3)
        expected = reference(**token_batch())["loss"]
        expected.backward()
        assert_same(loss, expected.detach())
        assert_same_gradients(model, reference)


class _Switched(Tagger):
    mixing = 0.0

    def forward(self, x):
        x = self.features(x)
        return self.head(x - self.mixing * x.mean(0) if self.mixing else x)


@on_ranks(2)
def test_mixing_that_is_switched_on_later_is_noticed():
    model, reference = pair(_Switched(), "dp=2")
    for mixing in (0.0, 0.5):
        model.mixing = reference.mixing = mixing
        check_loss(model, reference, token_batch(), token_mean)


class _WeighedByList(Tagger):
    def forward(self, x, weights):
        return super().forward(x) / sum(weights)


@pytest.mark.parametrize("parallel", ["dp=2", "pp=2"])
@on_ranks(2)
def test_lists_in_the_model_and_in_the_loss(parallel):
    batch = token_batch() | {"weights": list(range(1, 9))}

    def weighed(logits, batch):
        return (token_losses(logits, batch).sum(1) * torch.tensor(batch["weights"])).mean()

    check_loss(*pair(Tagger(), parallel, batch), batch, weighed, 3)
    model, reference = pair(_WeighedByList(), parallel, batch)
    weighed(reference(batch["x"], batch["weights"]), batch).backward()
    sw.forward_backward(model, batch, weighed)
    assert_same_gradients(model, reference)


@on_ranks(2)
def test_a_loss_that_logs_now_and_then_goes_back_to_one_pass():
    model, reference = pair(Tagger(), "dp=2")
    for logs in (False, True, False):

        def loss_fn(logits, batch, logs=logs):
            loss = token_mean(logits, batch)
            return loss + 0 * loss.item() if logs else loss

        check_loss(model, reference, token_batch(), loss_fn, 3)
        assert kind_of(model) is (LossKind.OPAQUE if logs else LossKind.ROW_TERMS)


@pytest.mark.parametrize("parallel", ["dp=2", "fsdp=2", "tp=2"])
@on_ranks(2)
def test_a_loss_that_reads_what_a_hook_has_kept(parallel):
    model, reference = pair(Tagger(), parallel)
    features = {}
    for network in (model, reference):
        network.blocks[1].register_forward_hook(lambda _, __, output: features.update(x=output))

    def summed(logits, batch):
        return token_mean(logits, batch) + features["x"].square().sum().sqrt()

    def detached(logits, batch):
        return (logits.mean(-1) - features["x"].detach().mean(-1)).square().mean()

    def after_a_read(logits, batch):
        return float(logits.detach().max()) * summed(logits, batch)

    for loss_fn in (summed, detached, after_a_read):
        check_loss(model, reference, token_batch(), loss_fn, 1)
        assert kind_of(model) is LossKind.WHOLE


@pytest.mark.parametrize("parallel", LAYOUTS)
@on_ranks(2)
def test_a_loss_that_reads_the_weights(parallel):
    model, reference = pair(Tagger(), parallel)
    for loss_fn in (token_mean, preference):

        def decayed(network, loss_fn=loss_fn):
            first = network.blocks[0].up.weight
            return lambda logits, batch: (
                loss_fn(logits, batch) + first.square().sum() + network.head.weight.abs().sum()
            )

        check_loss(model, reference, token_batch(), decayed(model), 3, decayed(reference))


@pytest.mark.parametrize("student", LAYOUTS)
@pytest.mark.parametrize("teacher", LAYOUTS)
@on_ranks(2)
def test_a_teacher_in_the_loss(student, teacher):
    model, reference = pair(Tagger(), student)
    teachers = pair(Tagger(1).requires_grad_(False), teacher)

    def distilling(network):
        def loss_fn(logits, batch):
            soft = network(batch["x"]).softmax(-1)
            return F.kl_div(logits.log_softmax(-1), soft, reduction="batchmean")

        return loss_fn

    ours, theirs = map(distilling, teachers)
    for rows, micro_batch in ((8, None), (5, 1), (1, None)):
        check_loss(model, reference, token_batch(rows), ours, micro_batch, theirs)
    if teacher == "dp=2" or teacher == student != "pp=2":
        assert kind_of(model) is LossKind.ROW_TERMS


@pytest.mark.parametrize("parallel", ["dp=2", "fsdp=2"])
@on_ranks(2)
def test_a_copy_of_the_model_as_the_reference_of_a_preference_loss(parallel):
    model, reference = pair(Tagger(), parallel)

    def against(network):
        def loss_fn(logits, batch):
            with torch.no_grad():
                frozen = network(x=batch["x"])
            return preference(logits - frozen.tanh(), batch)

        return loss_fn

    ours, theirs = against(copy.deepcopy(model)), against(copy.deepcopy(reference))
    for micro_batch in (None, 3):
        check_loss(model, reference, token_batch(), ours, micro_batch, theirs)
    assert kind_of(model) is LossKind.JOINT


@pytest.mark.parametrize("parallel", LAYOUTS)
@on_ranks(2)
def test_random_numbers_in_a_loss_are_those_of_one_micro_batch(parallel):
    def noisy(logits, batch):
        return (F.dropout(logits, 0.3) * torch.rand(len(logits), 1, 1)).square().mean()

    def shuffled(logits, batch):
        return (logits[torch.randperm(len(logits))] * logits).mean()

    models = [pair(Tagger(), layout)[0] for layout in ("tp=2", parallel)]
    for loss_fn in (noisy, shuffled):
        losses = []
        for model, micro_batch in zip(models, (None, 3), strict=True):
            torch.manual_seed(1)
            model.zero_grad()
            with may_gather():
                losses.append(sw.forward_backward(model, token_batch(), loss_fn, micro_batch))
        assert_same(*losses)
        for first, second in zip(*(model.parameters() for model in models), strict=True):
            assert_same(first.grad, second.grad.full_tensor())


@pytest.mark.parametrize("parallel", ["dp=2", "pp=2"])
@on_ranks(2)
def test_evaluation_takes_one_pass(parallel):
    model, reference = pair(Tagger(), parallel)
    batch = token_batch()
    for loss_fn in (preference, ODD_LOSSES[LossKind.OPAQUE]["positive"]):
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                loss = sw.forward_backward(model, batch, loss_fn, 3)
            assert_same(loss, loss_fn(reference(batch["x"]), batch).detach())
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("how", ["distributed", "own batches", "fully_shard"])
@on_ranks(2)
def test_batches_that_no_rank_has_whole(how):
    reference, batch = Tagger(), token_batch()
    own = {name: value.chunk(2)[dist.get_rank()] for name, value in batch.items()}
    mesh = sw.init_device_mesh("cpu", (2,))
    if how == "own batches":
        with settings(parallel_mode="data_parallel", gradients_mean=True):
            model = sw.parallelize(copy.deepcopy(reference), own)
    else:
        own = {name: sw.DTensor.from_local(rows, mesh, [sw.Shard(0)]) for name, rows in own.items()}
        model = copy.deepcopy(reference)
        sw.fully_shard(model) if how == "fully_shard" else sw.parallelize(model, batch, "dp=2")
    for loss_fn in (ROW_TERMS | JOINT | ODD_LOSSES[LossKind.OPAQUE]).values():
        for micro_batch in (None, 3):
            for network in (model, reference):
                network.zero_grad()
            expected = loss_fn(reference(batch["x"]), batch)
            expected.backward()
            with may_gather():
                assert_same(
                    sw.forward_backward(model, own, loss_fn, micro_batch), expected.detach()
                )
            assert_same_gradients(model, reference)


class Normalized(Tagger):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(5)

    def forward(self, x):
        return self.head(self.norm(self.features(x)))


@pytest.mark.parametrize("parallel", [*LAYOUTS, "fully_shard"])
@on_ranks(2)
def test_batch_norm_sees_the_whole_batch_unless_micro_batches_are_given(parallel):
    reference, batch = Normalized(), token_batch()
    model = copy.deepcopy(reference)
    sw.fully_shard(model) if parallel == "fully_shard" else sw.parallelize(model, batch, parallel)
    check_loss(model, reference, batch, token_mean)
    together = 2 if parallel in ("tp=2", "pp=2") else 4
    for network in (model, reference):
        network.zero_grad()
    with may_gather():
        loss = sw.forward_backward(model, batch, in_batch_negatives, 2)
    expected = in_batch_negatives(
        torch.cat(list(map(reference, batch["x"].split(together)))), batch
    )
    expected.backward()
    assert_same(loss, expected.detach())
    assert_same_gradients(model, reference)
    for ours, theirs in zip(model.buffers(), reference.buffers(), strict=True):
        assert_same(ours, theirs)


@pytest.mark.parametrize("parallel", LAYOUTS)
@on_ranks(2)
def test_an_error_in_a_loss_is_raised_on_all_ranks_and_adds_no_gradient(parallel):
    model, reference = pair(Tagger(), parallel)

    def refusing(logits, batch):
        raise KeyError("no such field")

    def misshaped(logits, batch):
        return (logits @ logits).mean()

    for loss_fn, text in ((refusing, "no such field"), (misshaped, "Expected size")):
        with pytest.raises((KeyError, RuntimeError), match=text), may_gather():
            sw.forward_backward(model, token_batch(), loss_fn, 3)
        assert all(parameter.grad is None for parameter in model.parameters())
    check_loss(model, reference, token_batch(), token_mean, 3)


@on_ranks(2)
def test_ranks_that_would_cut_the_batch_differently_raise():
    model, _ = pair(_Switched(), "dp=2")
    model.mixing = 0.5 * dist.get_rank()
    with pytest.raises(ValueError, match="different conclusions"):
        sw.forward_backward(model, token_batch(), token_mean)


@on_ranks(2)
def test_the_gradient_of_a_tensor_outside_the_model_cannot_be_read():
    model, _ = pair(Tagger(), "dp=2")
    scale = torch.ones((), requires_grad=True)
    sw.forward_backward(model, token_batch(), lambda logits, _: (logits * scale).mean())
    with pytest.raises(RuntimeError, match="outside the model"):
        torch.optim.SGD([scale], 0.1).step()


@on_ranks(2)
def test_a_loss_under_autocast():
    model, reference = pair(Tagger(), "dp=2")
    batch = token_batch()
    for loss_fn in (ROW_TERMS["cross-entropy and KL"], in_batch_negatives):
        for network in (model, reference):
            network.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            loss = sw.forward_backward(model, batch, loss_fn, 3)
            expected = loss_fn(reference(batch["x"]), batch)
        expected.backward()
        assert kind_of(model) is not LossKind.OPAQUE
        assert_same(loss, expected.detach().float(), rtol=1e-4, atol=0)
        # Each micro-batch rounds its own sums to bf16.
        assert_same_gradients(model, reference, tolerance=3e-2)
