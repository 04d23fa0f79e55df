"""torch.compile on a parallelized model: its blocks compile, or run eagerly with one warning."""

import contextlib
import copy
import types
import warnings

import peft
import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch.utils.checkpoint import checkpoint

import shardwright as sw
from checks import S0, assert_same, assert_same_gradients, counting, line
from models import build, make_batch
from ranks import on_ranks
from shardwright._compat import dynamo
from training import check_step


class Counting:
    """A backend that counts the products that compiled code runs, in both passes."""

    def __init__(self):
        self.graphs = self.products = 0
        self.backend = aot_autograd(fw_compiler=self._compile)

    def _compile(self, graph, _):
        self.graphs += 1
        products = sum(node.target is torch.ops.aten.mm.default for node in graph.graph.nodes)

        def run(inputs):
            self.products += products
            return graph(*inputs)

        run._boxed_call = True
        return run


@contextlib.contextmanager
def eager_warnings():
    torch.compiler.reset()
    dynamo._warned.clear()
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield texts
    texts += [str(warning.message) for warning in caught if warning.category is UserWarning]


def compile_blocks(model, backend):
    for block in model.model.layers:
        block.compile(backend=backend)


def uncached(rows=4, length=10, seed=0):
    return make_batch(rows, length, seed) | {"use_cache": False}


def rank_count(parallel, **_):
    return 2 ** len(parallel.split(","))


# Seven in a block's forward pass, and twice as many in its backward pass.
PRODUCTS_OF_A_BLOCK = 21


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    ("parallel", "options"),
    [
        ("dp=2", {}),
        ("fsdp=2", {}),
        ("fsdp=2", {"recompute": "full"}),
        ("pp=2", {"schedule": "zb-h1"}),
        ("pp=2,fsdp=2", {}),
        ("tp=2", {}),
        ("tp=2", {"sequence_parallel": True, "recompute": "full"}),
        ("fsdp=2,tp=2", {}),
        ("pp=2,tp=2", {}),
    ],
)
@on_ranks(rank_count)
def test_blocks_compile(parallel, options):
    reference, counter = build("llama", num_hidden_layers=4), Counting()
    with eager_warnings() as texts:
        model = sw.parallelize(copy.deepcopy(reference), uncached(), parallel, **options)
        compile_blocks(model, counter.backend)
        check_step(model, reference, uncached())
        graphs, counter.products = counter.graphs, 0
        check_step(model, reference, uncached(seed=1))
    assert not texts, texts
    assert counter.graphs == graphs <= 4
    assert counter.products >= PRODUCTS_OF_A_BLOCK * (1 if "pp" in parallel else 4)


@pytest.mark.sweep(2)
@pytest.mark.parametrize("parallel", ["fsdp=2", "tp=2"])
@pytest.mark.parametrize("way", ["before", "wrapped blocks", "whole model"])
@on_ranks(2)
def test_any_way_of_asking(way, parallel):
    reference, counter = build("llama"), Counting()
    inner = model = copy.deepcopy(reference)
    with eager_warnings() as texts:
        if way == "before":
            compile_blocks(model, counter.backend)
        sw.parallelize(model, uncached(), parallel)
        blocks = list(model.model.layers)
        if way == "wrapped blocks":
            for index, block in enumerate(blocks):
                model.model.layers[index] = torch.compile(block, backend=counter.backend)
        if way == "whole model":
            model = torch.compile(model, backend=counter.backend)
        sw.forward_backward(model, uncached())
    for index, block in enumerate(blocks):
        inner.model.layers[index] = block
    reference(**uncached()).loss.backward()
    assert_same_gradients(inner, reference)
    assert counter.products == 2 * PRODUCTS_OF_A_BLOCK
    assert len(texts) == (way == "whole model")


@pytest.mark.sweep(1)
@pytest.mark.parametrize("name", ["gpt2", "llama-9-heads", "phi3"])
@on_ranks(2)
def test_a_ranks_program_outside_a_step_and_at_new_lengths(name):
    reference, counter = build(name), Counting()
    with eager_warnings() as texts:
        model = sw.parallelize(copy.deepcopy(reference), uncached(), "tp=2")
        for block in model.transformer.h if name == "gpt2" else model.model.layers:
            block.compile(backend=counter.backend)
        for batch in (uncached(), make_batch(3, 7, style="padded") | {"use_cache": False}):
            for own in (model, reference):
                own(**batch).loss.backward()
            assert_same_gradients(model, reference)
        with torch.no_grad():
            assert_same(model(**batch).logits, reference(**batch).logits)
    assert not texts, texts
    # Both passes for each kind of mask, and one without gradients.
    assert counter.graphs == 5


def with_adapters(model):
    torch.manual_seed(1)
    config = peft.LoraConfig(
        r=2, target_modules=["q_proj", "down_proj"], lora_dropout=0.1, init_lora_weights=False
    )
    return peft.get_peft_model(model, config).train()


def packed(rows, length, seed):
    positions = torch.arange(length).remainder(7 + seed).repeat(rows, 1)
    return uncached(rows, length, seed) | {"position_ids": positions}


_DROPOUT = {"resid_pdrop": 0.2, "attn_pdrop": 0.2}
# The model, its batches, the options, and the products that must be compiled.
OPTION_CASES = {
    "fsdp=2": (lambda: build("llama"), make_batch, {"recompute": "full"}, 42),
    "tp=2": (lambda: build("llama"), make_batch, {}, 42),
    "tp=2 by sequence": (
        lambda: build("llama"),
        make_batch,
        {"sequence_parallel": True, "recompute": "full"},
        42,
    ),
    "tp=2 selective": (lambda: build("llama"), make_batch, {"recompute": "selective"}, 42),
    "dp=2 selective": (lambda: build("llama"), make_batch, {"recompute": "selective"}, 42),
    "tp=2 with dropout": (lambda: build("gpt2", **_DROPOUT), make_batch, {}, 16),
    "dp=2 with dropout": (lambda: build("gpt2", **_DROPOUT), make_batch, {}, 16),
    "tp=2 with adapters": (lambda: with_adapters(build("llama")), make_batch, {}, 40),
    "tp=2 packed": (lambda: build("llama"), packed, {}, 42),
    "fsdp=2 packed": (lambda: build("llama"), packed, {}, 42),
    "tp=2 with experts": (lambda: build("mixtral"), uncached, {}, 24),
    "dp=2,ep=2": (lambda: build("mixtral"), uncached, {}, 24),
    "cp=2": (lambda: build("llama"), uncached, {}, 42),
    "pp=2": (lambda: build("llama", num_hidden_layers=4), uncached, {"micro_batch": 2}, 21),
}


@pytest.mark.sweep(4)
@pytest.mark.parametrize("case", OPTION_CASES)
@on_ranks(2)
def test_the_option_compiles_once_for_all_blocks_and_lengths(case):
    make_model, make, options, least_products = OPTION_CASES[case]
    counter, graphs = Counting(), []
    with eager_warnings() as texts:
        model, eager = (
            sw.parallelize(make_model(), make(4, 16, 0), case.split()[0], compile=how, **options)
            for how in (counter.backend, False)
        )
        for own in (model, eager):
            sw.attend_by_document(own)
        for seed, length in enumerate((16, 22, 27)):
            counter.products = 0
            for own in (model, eager):
                own.zero_grad()
                torch.manual_seed(seed)
                sw.forward_backward(own, make(4, length, seed))
            graphs.append(counter.graphs)
            for ours, theirs in zip(model.parameters(), eager.parameters(), strict=True):
                assert (ours.grad is None) == (theirs.grad is None)
                if ours.grad is not None:
                    assert_same(ours.grad, theirs.grad.full_tensor())
    assert not texts, texts
    assert counter.products >= least_products
    assert graphs == [2 if case in ("fsdp=2", "tp=2") else graphs[0]] * 3, graphs


class Noisy(torch.nn.Module):
    """It draws within a checkpoint, and within `no_grad`."""

    def forward(self, rows):
        with torch.no_grad():
            kept = torch.rand_like(rows) > 0.3
        return checkpoint(torch.nn.functional.dropout, rows * kept, use_reentrant=False)


@pytest.mark.parametrize("parallel", ["tp=2", "dp=2"])
@on_ranks(2)
def test_draws_within_checkpoints_and_other_modes(parallel):
    def make(compile):
        model = build("llama", num_hidden_layers=1)
        model.model.layers[0].mlp.act_fn = Noisy()
        model.gradient_checkpointing_enable()
        return sw.parallelize(model.train(), uncached(), parallel, compile=compile)

    model, eager = make("eager"), make(False)
    for own in (model, eager):
        torch.manual_seed(0)
        sw.forward_backward(own, uncached())
    for ours, theirs in zip(model.parameters(), eager.parameters(), strict=True):
        assert_same(ours.grad, theirs.grad.full_tensor())


@pytest.mark.sweep(0)
@on_ranks(4)
def test_replicas_that_have_traced_other_graphs_meet_in_a_plain_call():
    reference, batch = build("llama", num_hidden_layers=1), uncached()
    batch["attention_mask"] = torch.ones(4, 10, dtype=torch.long)
    batch["attention_mask"][3, -2:] = 0
    model = sw.parallelize(copy.deepcopy(reference), batch, "dp=2,tp=2", compile="eager")
    check_step(model, reference, batch)
    assert_same(model(**batch).loss, reference(**batch).loss)


@on_ranks(2)
def test_a_split_block_with_a_cache_runs_eagerly():
    reference = build("llama")
    model = sw.parallelize(copy.deepcopy(reference), make_batch(), "tp=2")
    with eager_warnings() as texts:
        compile_blocks(model, "eager")
        check_step(model, reference, make_batch())
    (text,) = texts
    assert "it is given a cache" in text


@on_ranks(2)
def test_a_function_of_distributed_tensors_runs_eagerly():
    tensor = sw.distribute_tensor(counting(4, 2), line(), [S0]).requires_grad_()
    with eager_warnings() as texts:
        function = torch.compile(lambda rows: (rows.sin() @ rows.t()).sum(), backend="eager")
        for _ in range(2):
            function(tensor).backward()
    plain = counting(4, 2).requires_grad_()
    (2 * (plain.sin() @ plain.t()).sum()).backward()
    assert_same(tensor.grad, plain.grad)
    assert len(texts) == 1


@on_ranks(2)
def test_fully_shard():
    reference, counter = build("llama"), Counting()
    model = copy.deepcopy(reference)
    with eager_warnings() as texts:
        compile_blocks(model, counter.backend)
        for module in (*model.model.layers, model):
            sw.fully_shard(module)
        check_step(model, reference, uncached())
    assert not texts, texts
    assert counter.products == 2 * PRODUCTS_OF_A_BLOCK


@on_ranks(2)
def test_our_hooks_break_no_graph_of_another_model():
    sw.attend_by_document(sw.parallelize(build("llama"), uncached(), "dp=2"))
    reference = build("llama")
    with eager_warnings() as texts:
        other = torch.compile(copy.deepcopy(reference), backend="eager", fullgraph=True)
        assert_same(other(**uncached()).logits, reference(**uncached()).logits)
    assert not texts, texts


@pytest.mark.sweep(1)
@pytest.mark.parametrize("way", ["blocks", "whole model"])
@pytest.mark.parametrize("parallel", ["dp=2", "tp=2"])
@on_ranks(2)
def test_compiled_blocks_attend_by_document(parallel, way):
    batch = uncached(length=64) | {"position_ids": torch.arange(64).remainder(24).expand(4, -1)}
    reference, counter = build("llama"), Counting()
    model = copy.deepcopy(reference)
    with eager_warnings() as texts:
        assert sw.attend_by_document(model)
        sw.parallelize(model, batch, parallel)
        if way == "blocks":
            compile_blocks(model, counter.backend)
        else:
            model.compile(backend=counter.backend)
        check_step(model, reference, batch)
    assert len(texts) == (way == "whole model")
    assert counter.products == 2 * PRODUCTS_OF_A_BLOCK


@on_ranks(2)
def test_a_ranks_program_follows_its_modules_settings():
    config = peft.LoraConfig(r=2, target_modules=["up_proj"], init_lora_weights=False)
    reference = peft.inject_adapter_in_model(config, build("llama", num_hidden_layers=1))
    changes = [
        lambda mlp: None,
        lambda mlp: mlp.up_proj.set_scale("default", 0.1),
        lambda mlp: setattr(mlp, "act_fn", torch.nn.Tanh()),
    ]
    with eager_warnings() as texts:
        model = sw.parallelize(copy.deepcopy(reference), uncached(), "tp=2")
        compile_blocks(model, "eager")
        for change in changes:
            for own in (model, reference):
                change(own.model.layers[0].mlp)
            check_step(model, reference, uncached())
    assert not texts, texts


SCALES = {"table": 1.0}


def scale_in_table():
    return SCALES["table"]


@on_ranks(2)
def test_a_ranks_program_follows_values_outside_its_modules():
    options, enclosed = types.SimpleNamespace(scale=1.0), [1.0]

    class Scaled(torch.nn.Module):
        scale = 1.0

        def forward(self, rows):
            return rows.tanh() * (self.scale * options.scale * enclosed[0] * scale_in_table())

    reference = build("llama", num_hidden_layers=1)
    reference.model.layers[0].mlp.act_fn = Scaled()
    changes = [
        lambda: SCALES.update(table=1.0),
        lambda: SCALES.update(table=2.0),
        lambda: setattr(options, "scale", 2.0),
        lambda: setattr(Scaled, "scale", 2.0),
        lambda: enclosed.insert(0, 2.0),
    ]
    with eager_warnings() as texts:
        model = sw.parallelize(copy.deepcopy(reference), uncached(), "tp=2")
        compile_blocks(model, "eager")
        for change in changes:
            change()
            check_step(model, reference, uncached())
    assert not texts, texts
