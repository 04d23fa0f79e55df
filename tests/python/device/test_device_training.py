"""Every kind of parallelism on the device, against plain PyTorch on the CPU."""

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

import shardwright as sw
from accelerator import DEVICE, Calls, needs_accelerator, needs_simulation, on_ranks, rank_count
from checks import assert_as_exact_as_plain, assert_same, assert_same_gradients
from models import build, make_batch
from training import Network, check_step, train_side_by_side


def cases(*rows):
    return pytest.mark.parametrize(("parallel", "name", "options"), rows, ids=str)


@pytest.mark.sweep(8)
@cases(
    ("dp=1", "gpt2", {}),
    ("dp=2", "llama-9-heads", {}),
    ("fsdp=2", "llama-9-heads", {}),
    ("fsdp=2", "gpt2", {"zero_stage": 1, "recompute": "full"}),
    ("tp=2", "llama-9-heads", {}),
    ("tp=2", "gpt2", {"sequence_parallel": True, "loss_chunk": 8}),
    ("pp=2", "llama-9-heads", {}),
    ("cp=2", "llama", {"cp_method": "ring"}),
    ("cp=2", "llama", {"cp_method": "ulysses", "recompute": "selective"}),
    ("dp=2,ep=2", "mixtral", {}),
    ("dp=2,fsdp=2", "llama", {"zero_stage": 2}),
    ("fsdp=2,tp=2", "llama-9-heads", {"recompute": "selective"}),
    ("pp=2,tp=2", "llama", {"schedule": "zb-h1", "transport": "batched"}),
    ("fsdp=2,pp=2", "gpt2", {}),
    ("cp=2,tp=2", "llama", {}),
    ("cp=4", "llama", {"cp_method": "hybrid"}),
    ("fsdp=2,cp=2,ep=2", "qwen3-moe", {}),
    ("dp=2,pp=2,ep=2", "mixtral", {}),
)
@on_ranks(rank_count)
def test_training_matches_one_process(parallel, name, options):
    model = sw.parallelize(build(name), make_batch(), parallel, **options)
    assert {parameter.device.type for parameter in model.parameters()} == {DEVICE}
    reference = build(name)
    check_step(model, reference, make_batch(style="padded"))
    for network in (model, reference):
        network.zero_grad()
    train_side_by_side(model, reference, steps=2)


@pytest.mark.sweep(1)
@pytest.mark.parametrize(
    ("schedule", "transport"),
    [("1f1b", "plain"), ("interleaved", "batched"), ("zb-v", "edges"), ("gpipe", "edges")],
)
@on_ranks(4)
def test_long_pipelines_with_growing_payloads(schedule, transport):
    reference = build("llama", num_hidden_layers=8)
    options = {"schedule": schedule, "transport": transport}
    model = sw.parallelize(build("llama", num_hidden_layers=8), make_batch(8), "pp=4", **options)
    for length in (6, 12):
        check_step(model, reference, make_batch(8, length), micro_batch=1)


@pytest.mark.sweep(3)
@pytest.mark.parametrize("parallel", ["auto", "dp=2", "fsdp=2", "tp=2", "pp=2", "cp=2"])
@on_ranks(2)
def test_a_script_for_cpus_runs_on_the_device(parallel):
    batch, reference = make_batch(style="padded"), build("llama")
    model = sw.parallelize(build("llama"), batch, parallel)
    output = model(**batch)
    assert output.logits.device.type == DEVICE
    assert_same(output.logits, reference(**batch).logits, rtol=1e-4, atol=1e-5)
    check_step(model, reference, batch)


@pytest.mark.sweep(2)
@needs_simulation
@pytest.mark.parametrize("parallel", ["dp=2", "fsdp=2", "tp=2", "pp=2"])
@on_ranks(2)
def test_a_model_that_every_rank_has_put_on_the_first_device(parallel):
    batch = {name: tensor.to("sim:0") for name, tensor in make_batch().items()}
    model = sw.parallelize(build("llama").to("sim:0"), batch, parallel)
    assert model(**batch).logits.device.index == dist.get_rank()
    check_step(model, build("llama"), make_batch())


@on_ranks(2)
def test_a_model_that_branches_on_its_weights_is_captured_on_the_device():
    class Branching(Network):
        def forward(self, x):
            return super().forward(x if self.head.weight.sum() > 0 else -x)

    rows, reference = torch.randn(6, 4), Branching()
    model = sw.parallelize(Branching(), {"x": rows}, "tp=2")
    for network in (model, reference):
        network(rows).square().mean().backward()
    assert_same_gradients(model, reference)


@on_ranks(2)
def test_weights_that_are_gathered_in_bf16():
    policy = sw.MixedPrecisionPolicy(torch.bfloat16)
    model = sw.parallelize(build("gpt2"), make_batch(), "fsdp=2", mp_policy=policy)
    reference, batch = build("gpt2"), make_batch()
    sw.forward_backward(model, batch)
    assert_as_exact_as_plain(model, reference, batch, DEVICE)


@pytest.mark.sweep(3)
@needs_accelerator
@cases(
    ("fsdp=2", "llama-9-heads", {"offload_policy": sw.CPUOffloadPolicy()}),
    ("fsdp=2", "gpt2", {"offload_activations": True, "recompute": "selective"}),
    ("tp=2", "llama", {"offload_activations": True}),
    ("dp=1", "llama", {"offload_policy": sw.CPUOffloadPolicy(), "offload_activations": True}),
    ("dp=2,fsdp=2", "llama", {"offload_policy": sw.CPUOffloadPolicy(pin_memory=False)}),
    (
        "fsdp=2,pp=2",
        "llama",
        {"offload_policy": sw.CPUOffloadPolicy(), "offload_activations": True},
    ),
)
@on_ranks(rank_count)
def test_offload(parallel, name, options):
    model = sw.parallelize(build(name), make_batch(), parallel, **options)
    assert all(
        parameter.is_cpu == ("offload_policy" in options) for parameter in model.parameters()
    )
    train_side_by_side(model, build(name), steps=2)


@needs_accelerator
@on_ranks(2)
def test_offload_frees_activations_and_copies_no_weights():
    def held_bytes(offloads):
        rows = torch.ones(4096, 4, device=DEVICE)
        model = sw.parallelize(Network(), {"x": rows}, "fsdp=2", offload_activations=offloads)
        model(rows).sum().backward()
        before = torch.accelerator.memory_allocated()
        with Calls() as calls:
            loss = model(rows).sum()
        assert loss.requires_grad
        return torch.accelerator.memory_allocated() - before, calls.names.count("clone")

    (kept, clones), (left, copies) = held_bytes(False), held_bytes(True)
    assert left < kept / 10
    # A block saves four activations, and three weights.
    assert copies - clones == 3 * 4 + 1


@needs_accelerator
@pytest.mark.parametrize("parallel", ["dp=2", "fsdp=2"])
@on_ranks(2)
def test_tensors_in_flat_buffers_are_aligned(parallel):
    model, addresses = Network(), []
    batch = {"x": torch.ones(6, 4)}
    sw.parallelize(model, batch, parallel, mixes_samples=False)

    def note(tensor):
        addresses.append(
            (tensor.to_local() if isinstance(tensor, sw.DTensor) else tensor).data_ptr()
        )

    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_pre_hook(lambda module, _: note(module.weight))
    sw.forward_backward(model, batch, lambda output, _: output.square().mean())
    for parameter in model.parameters():
        note(parameter.grad)
    assert len(addresses) > 20
    assert not any(address % 16 for address in addresses)


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    ("saved", "loaded"), [("fsdp=2,tp=2", "dp=2,pp=2"), ("cp=2,pp=2", "fsdp=4")]
)
@on_ranks(4)
def test_checkpoints_and_exports(saved, loaded, tmp_path):
    def state_under(parallel):
        model = (
            sw.parallelize(build("llama-9-heads"), make_batch(), parallel)
            if parallel
            else build("llama-9-heads")
        )
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-4)}

    def step(state, reference, seed):
        check_step(state["model"], reference["model"], make_batch(seed=seed))
        for holder in (state, reference):
            holder["optimizer"].step()

    first, reference = state_under(saved), state_under(None)
    step(first, reference, 0)
    saving = sw.save(first, tmp_path / "checkpoint", background=True)
    # The checkpoint must not see what the device does next.
    with torch.no_grad():
        torch._foreach_zero_(list(first["model"].parameters()))
    saving.result()
    second = sw.load(state_under(loaded), tmp_path / "checkpoint")
    step(second, reference, 1)
    sw.save_pretrained(second["model"], tmp_path / "model")
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    sliced = sw.from_pretrained(tmp_path / "model", parallel=saved)
    assert sliced.device.type == DEVICE
    for *ours, wanted in zip(
        exported.parameters(), sliced.parameters(), reference["model"].parameters(), strict=True
    ):
        for parameter in ours:
            assert_same(parameter, wanted, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("parallel", "backend"),
    [
        ("dp=2", "gloo"),
        ("fsdp=2", dist.get_default_backend_for_device(DEVICE)),
        ("dp=2,tp=2", "gloo"),
    ],
)
@on_ranks(rank_count)
def test_the_loader(parallel, backend):
    generator = torch.Generator().manual_seed(0)
    lengths = [3, 17, 2, 9, 30, 5, 11, 4]
    samples = [
        {"input_ids": torch.randint(100, (count,), generator=generator)} for count in lengths
    ]
    model, reference = sw.parallelize(build("llama"), make_batch(), parallel), build("llama")
    replica = dist.get_rank() * 2 // dist.get_world_size()
    source = torch.utils.data.DataLoader(samples[4 * replica :][:4], batch_size=4, collate_fn=list)
    (batch,) = sw.BalancedLoader(source, model, max_tokens=32, backend=backend)
    assert batch["input_ids"].device.type == DEVICE
    loss = sw.forward_backward(model, batch)
    total = sum(
        reference(ids := sample["input_ids"][None], labels=ids).loss * (ids.numel() - 1)
        for sample in samples
    )
    (expected := total / (sum(lengths) - len(lengths))).backward()
    assert_same(loss, expected.detach())
    assert_same_gradients(model, reference)


@on_ranks(4)
def test_tensors_move_between_any_layouts():
    square = sw.init_device_mesh(DEVICE, (2, 2))
    row = sw.init_device_mesh(DEVICE, (4,))
    pair = sw.DeviceMesh(DEVICE, [3, 1])
    places = [
        (row, [sw.Shard(0)]),
        (square, [sw.Shard(1), sw.Shard(0)]),
        (pair, [sw.Shard(1)]),
        (square, [sw.Replicate(), sw.Shard(0)]),
        (row, [sw.Replicate()]),
    ]
    for dtype in (torch.float64, torch.bfloat16, torch.int16, torch.bool, torch.complex64):
        values = (torch.arange(35).view(5, 7) % 3).to(dtype)
        tensor = sw.distribute_tensor(values, row, [sw.Shard(1)])
        assert_same(tensor.sum(1), values.sum(1))
        for mesh, placements in places:
            tensor = tensor.redistribute(mesh, placements)
        assert_same(tensor, values)


@on_ranks(2)
def test_random_numbers_are_the_cpus():
    like = sw.distribute_tensor(
        torch.zeros(5, 3, 7), sw.init_device_mesh(DEVICE, (2,)), [sw.Shard(1)]
    )
    on_host = sw._C.counter_uniform(7, like.cpu(), False)
    assert on_host.is_cpu
    assert torch.equal(sw._C.counter_uniform(7, like, True).cpu(), on_host)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("parallel", ["fsdp=2", "tp=2"])
@on_ranks(2)
def test_compiled_blocks_and_a_fused_loss(parallel):
    backend = "inductor" if DEVICE == "cuda" else "aot_eager"
    batch, reference = make_batch(4, 40) | {"use_cache": False}, build("llama")
    model = sw.parallelize(build("llama"), batch, parallel, compile=backend, loss_chunk=32)
    check_step(model, reference, batch)
