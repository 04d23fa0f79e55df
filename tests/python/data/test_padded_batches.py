"""A loader's batch, cut into bins or whole and padded, gives what its samples give one by one."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
)

import shardwright as sw
from checks import assert_same, assert_same_gradients, whole
from models import SMALL, VOCABULARY, build
from ranks import on_ranks

# The first is so long that replicas get unequal numbers of samples.
LENGTHS = [17, 3, 5, 2, 4, 6, 3]


def make_tokens(extra=0):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(10, 90, (length + extra,), generator=generator) for length in LENGTHS]


def as_plain(batch):
    return {name: whole(value) for name, value in batch.items()}


def as_row(sample):
    return {name: value if value.dim() > 1 else value[None] for name, value in sample.items()}


def loss_of(model, batch, loss_fn):
    if loss_fn is None:
        return model(**batch).loss
    loss = loss_fn(model(**{name: batch[name] for name in batch if name != "labels"}), batch)
    return loss[0] if isinstance(loss, tuple) else loss


def check(reference, samples, count_of, loss_fn=None, micro_batch=2, **options):
    """Compares a step, and its padded batch in one process, with the samples one by one.

    `count_of` gives what a sample's loss divides by. It returns the padded batch.
    """
    reference.zero_grad()
    plain, model = copy.deepcopy(reference), sw.fully_shard(copy.deepcopy(reference))
    losses = [loss_of(reference, as_row(sample), loss_fn) * count_of(sample) for sample in samples]
    (expected := sum(losses) / sum(map(count_of, samples))).backward()
    (batch,) = sw.BalancedLoader(samples, model, batch_size=len(samples), **options)
    padded = as_plain(batch)
    (loss := loss_of(plain, padded, loss_fn)).backward()
    assert_same(loss, expected)
    assert_same_gradients(plain, reference)
    assert_same(sw.forward_backward(model, batch, loss_fn, micro_batch), expected.detach())
    assert_same_gradients(model, reference)
    return padded


def tokens_in(sample):
    return len(sample["input_ids"])


def predictions_in(sample):
    return tokens_in(sample) - 1


def classifier(kind, **changes):
    config = AutoConfig.for_model(kind, **SMALL | changes, initializer_range=0.2)
    return AutoModelForSequenceClassification.from_config(config).eval()


@pytest.mark.parametrize("label_count", [3, 1])
@on_ranks(2)
def test_a_classifier_is_padded_with_its_own_token_and_gets_no_empty_row(label_count):
    model = classifier("llama", pad_token_id=7, num_labels=label_count)
    samples = [
        {"input_ids": ids, "labels": ids[0] % 3 if label_count > 1 else ids[0] / 50}
        for ids in make_tokens()
    ]
    padded = check(model, samples, lambda _: 1)
    assert len(padded["input_ids"]) == len(samples)
    assert set(padded["input_ids"][padded["attention_mask"] == 0].tolist()) == {7}


@on_ranks(2)
def test_experts_serve_replicas_with_more_rows_than_their_own_or_with_none():
    reference = classifier("mixtral", pad_token_id=7, num_key_value_heads=2, num_local_experts=2)
    samples = [{"input_ids": ids, "labels": ids[0] % 2} for ids in make_tokens()]
    example = {"input_ids": samples[1]["input_ids"].repeat(2, 1), "labels": torch.arange(2)}
    model = sw.parallelize(copy.deepcopy(reference), example, "dp=2,ep=2")
    for step in (samples, samples[:1]):
        model.zero_grad(), reference.zero_grad()
        (sum(reference(**as_row(sample)).loss for sample in step) / len(step)).backward()
        (batch,) = sw.BalancedLoader(step, model, batch_size=len(step))
        sw.forward_backward(model, batch, micro_batch=1)
        assert_same_gradients(model, reference)


@pytest.mark.parametrize("parallel", ["dp=2,tp=2", "dp=2,pp=2"])
@on_ranks(4)
def test_a_batch_with_unequal_rows_works_copied_or_passed_to_the_model(parallel):
    reference = classifier("llama", pad_token_id=7, use_cache=False)
    samples = [{"input_ids": ids, "labels": ids[0] % 2} for ids in make_tokens()]
    (example,) = sw.BalancedLoader(samples, reference, batch_size=len(samples))
    model = sw.parallelize(copy.deepcopy(reference), as_plain(example), parallel)
    (sum(reference(**as_row(sample)).loss for sample in samples) / len(samples)).backward()
    (batch,) = sw.BalancedLoader(samples, model, batch_size=len(samples))
    assert len(batch["labels"].to_local()) not in (3, 4)
    for given in (batch, {**batch}):
        sw.forward_backward(model, given)
        assert_same_gradients(model, reference)
        model.zero_grad()
    if "pp" not in parallel:
        model(**batch).loss.backward()
        assert_same_gradients(model, reference)


def test_a_classifier_without_a_pad_token_is_padded_on_the_left():
    model, tokens = classifier("gpt2", pad_token_id=None), make_tokens()
    (batch,) = sw.BalancedLoader(tokens, model, batch_size=len(tokens))
    for row, ids in enumerate(tokens):
        own = {name: value[row, None] for name, value in batch.items()}
        assert_same(model(**own).logits, model(ids[None]).logits)


class Own(nn.Module):
    """A causal model that takes positions, but lets a token see all before it in its row."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.places = nn.Embedding(VOCABULARY, 8), nn.Embedding(32, 8)
        self.head = nn.Linear(8, VOCABULARY)

    def attend(self, ids, positions, allowed):
        hidden = self.words(ids) + self.places(positions)
        allowed = allowed | torch.eye(ids.shape[1], dtype=torch.bool)
        return self.head(F.scaled_dot_product_attention(hidden, hidden, hidden, allowed, scale=0.1))

    def forward(self, input_ids, position_ids=None):
        positions = self.positions_for(input_ids, position_ids)
        return self.attend(input_ids, positions, self.allowed(positions))

    def positions_for(self, ids, given):
        return torch.arange(ids.shape[1]).expand_as(ids) if given is None else given

    def allowed(self, positions):
        return torch.ones(2 * positions.shape[1:], dtype=torch.bool).tril()


class Apart(Own):
    """Its tokens see their whole document, in both directions."""

    def allowed(self, positions):
        documents = (positions == 0).cumsum(1)
        return documents[:, :, None] == documents[:, None]


class FromTwo(Own):
    def positions_for(self, ids, given):
        return 2 + super().positions_for(ids, None) if given is None else given


class Masked(Own):
    def forward(self, input_ids, attention_mask=None):
        live = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        return self.attend(input_ids, (live.cumsum(1) - 1).clamp(min=0), live[:, None] > 0)


class PoolsLast(Masked):
    def forward(self, input_ids, attention_mask=None):
        return super().forward(input_ids, attention_mask)[:, -1]


class PoolsAll(Own):
    def forward(self, input_ids):
        return self.head(self.words(input_ids).mean(1))


def unshifted_loss(output, batch, name="labels"):
    logits = getattr(output, "logits", output)
    return F.cross_entropy(logits.flatten(0, -2), batch[name].flatten())


def shifting_loss(output, batch):
    logits = getattr(output, "logits", output)
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten())


@pytest.mark.parametrize(("kind", "shares"), [(Own, 0), (Apart, 1), (FromTwo, 0), (Masked, 0)])
@on_ranks(2)
def test_a_module_shares_bins_only_if_it_keeps_samples_apart(kind, shares):
    samples = [{"input_ids": ids, "labels": ids} for ids in make_tokens()]
    padded = check(kind(), samples, predictions_in, shifting_loss, max_tokens=20)
    assert (len(padded["input_ids"]) < len(samples)) == shares


@on_ranks(2)
def test_a_module_that_pools_its_last_token_is_padded_on_the_left():
    samples = [{"input_ids": ids, "labels": ids[0]} for ids in make_tokens()]
    assert check(PoolsLast(), samples, lambda _: 1, unshifted_loss)["attention_mask"][:, -1].all()


@on_ranks(2)
def test_a_loader_without_a_model_serves_only_models_that_suit_its_batches():
    class TakesAnything(Own):
        def forward(self, input_ids, position_ids, use_cache):
            return super().forward(input_ids, position_ids)

    bloom = AutoModelForCausalLM.from_config(AutoConfig.for_model("bloom", **SMALL))
    (shared,) = sw.BalancedLoader(make_tokens(), batch_size=7)
    (alone,) = sw.BalancedLoader(make_tokens(), batch_size=7, budgets={"samples": 1})
    for model in map(sw.fully_shard, (bloom, TakesAnything(), classifier("llama"))):
        with pytest.raises(ValueError, match="Give the loader the model"):
            sw.forward_backward(model, shared, shifting_loss)
    for model, batch in ((sw.fully_shard(build("llama")), shared), (bloom, alone)):
        assert sw.forward_backward(model, batch).isfinite()


def test_padding_that_a_model_would_see_is_refused_unless_it_is_named():
    assert len(list(sw.BalancedLoader([[1, 2], [3, 4]], PoolsAll(), batch_size=2))) == 1
    with pytest.raises(ValueError, match="padding changes what the model computes"):
        list(sw.BalancedLoader([[1, 2], [3]], PoolsAll(), batch_size=2))
    (batch,) = sw.BalancedLoader([[1, 2], [3]], PoolsAll(), batch_size=2, padding={"input_ids": 9})
    assert batch["input_ids"].tolist() == [[1, 2], [3, 9]]


@on_ranks(2)
def test_a_language_model_that_is_not_causal_gets_a_mask():
    config = AutoConfig.for_model("bert", **SMALL, initializer_range=0.2)
    model = AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        # Their gradients are zero but for rounding.
        parameter.requires_grad_(not name.endswith("key.bias"))
    check(model, [{"input_ids": ids, "labels": ids} for ids in make_tokens()], predictions_in)


@on_ranks(2)
def test_labels_that_are_already_shifted_stay_whole_in_shared_rows():
    # One sample's labels are its tokens too, and another has a single token.
    rows = [*make_tokens(1), torch.tensor([5, 5, 5]), torch.tensor([6, 7])]
    samples = [{"input_ids": ids[:-1], "labels": ids[1:]} for ids in rows]
    for model in (build("llama"), Apart()):
        assert len(check(model, samples, tokens_in, unshifted_loss, max_tokens=20)["labels"]) <= 4
    check(build("llama"), samples[:-1], predictions_in, max_tokens=20)
    for sample in samples:
        sample |= {"shift_labels": sample["labels"], "labels": sample["input_ids"]}
    assert len(check(build("llama"), samples, tokens_in, max_tokens=20)["labels"]) <= 4


@on_ranks(2)
def test_labels_that_are_not_tokens_are_right_whether_or_not_the_loss_shifts_them():
    samples = [{"input_ids": ids, "labels": ids} for ids in make_tokens()]
    # Only one replica sees such labels.
    samples[2]["labels"] = samples[2]["labels"] % 7
    check(build("llama"), samples, predictions_in)
    check(build("llama"), samples, tokens_in, unshifted_loss)


@on_ranks(2)
def test_other_fields_that_a_loss_reads():
    def masked_loss(output, batch):
        logits, mask = output.logits[:, :-1].transpose(1, 2), batch["loss_mask"][:, 1:]
        losses = F.cross_entropy(logits, batch["input_ids"][:, 1:], reduction="none")
        return (losses * mask).sum() / mask.sum(), mask.sum()

    def loss_of_targets(output, batch):
        return unshifted_loss(output, batch, "targets"), (batch["targets"] >= 0).sum()

    for first, shares in ((0.0, True), (1.0, False)):
        samples = [
            {"input_ids": ids, "loss_mask": F.pad(torch.ones(len(ids) - 1), (1, 0), value=first)}
            for ids in make_tokens()
        ]
        padded = check(build("llama"), samples, predictions_in, masked_loss)
        assert (len(padded["input_ids"]) < len(samples)) == shares
    samples = [{"input_ids": ids[:-1], "targets": ids[1:]} for ids in make_tokens(1)]
    check(build("llama"), samples, tokens_in, loss_of_targets)


@pytest.mark.parametrize("side", ["left", "right"])
def test_collated_fields_keep_the_number_that_marked_their_padding(side):
    def collate(rows, value):
        return pad_sequence(list(map(torch.tensor, rows)), True, value, side)

    collated = {
        "input_ids": collate([[3, 4, 5], [6]], 9),
        "attention_mask": collate([[1, 1, 1], [1]], 0),
        "tags": collate([[0, 1, 0], [1]], -1),
        "scores": collate([[0.5, 0.5, 0.5], [0.25]], 0),
    }
    # The second step has no padding of its own.
    steps = [collated, [{name: collated[name][0, :n] for name in collated} for n in (2, 1)]]
    loader = sw.BalancedLoader(steps)
    batch = next(iter(loader))
    assert batch["tags"].tolist() == [[0, 1, 0], [1, -1, -1]]
    assert batch["scores"].tolist() == [[0.5, 0.5, 0.5], [0.25, 0, 0]]
    assert batch["labels"].tolist() == [[-100, 4, 5], [-100] * 3]
    resumed = sw.BalancedLoader(steps)
    resumed.load_state_dict(loader.state_dict())
    assert [batch["tags"].tolist() for batch in resumed] == [[[0, 1], [0, -1]]]


def qwen3_vl():
    rope = {"rope_type": "default", "rope_theta": 10.0, "mrope_section": [2, 1, 1]}
    text = SMALL | {"num_key_value_heads": 2, "head_dim": 8, "rope_parameters": rope}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2}
    vision |= {"patch_size": 2, "temporal_patch_size": 1, "out_hidden_size": 16}
    vision |= {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    config = AutoConfig.for_model(
        "qwen3_vl",
        text_config=text | {"initializer_range": 0.2},
        vision_config=vision | {"initializer_range": 0.2},
        image_token_id=5,
        video_token_id=6,
    )
    return AutoModelForImageTextToText.from_config(config)


@on_ranks(2)
def test_a_vision_language_model_makes_its_own_positions():
    model, samples = qwen3_vl(), []
    for index, ids in enumerate(make_tokens()):
        height = 2 * (index % 3)
        ids = torch.cat([ids[:1], torch.full((height,), 5), ids[1:]])
        samples.append({"input_ids": ids, "labels": ids, "mm_token_type_ids": (ids == 5).long()})
        if height:
            samples[-1]["pixel_values"] = torch.randn(4 * height, 12)
            samples[-1]["image_grid_thw"] = torch.tensor([[1, height, 4]])
    # In the second step only one replica has an image.
    for step in (samples, samples[:2]):
        assert "position_ids" not in check(model, step, predictions_in)
    assert len(check(model, samples[::3], predictions_in)["position_ids"]) == 2
