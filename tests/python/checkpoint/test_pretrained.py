"""Hugging Face folders: reading them in slices, and writing them as they came."""

import copy
import json
import os
import random

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file, save_file
from transformers import conversion_mapping
from transformers import core_model_loading as loading

import shardwright as sw
from checks import assert_same
from models import build, make_batch
from ranks import on_ranks
from shardwright._checkpoint import slabs, weight_files
from shardwright._hf.boxes import BoxTracer
from shardwright._parallel.parallelize import parallelize_and_fill
from shardwright._plan.options import Options
from shardwright._train.model_source import example_for, find_model
from shardwright._train.options import LoraOptions

TEXT = {
    "vocab_size": 260,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
GROUPED = {**TEXT, "num_key_value_heads": 2, "head_dim": 8}
QWEN = {
    **GROUPED,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
QWEN_MOE = {
    **QWEN,
    "num_experts": 12,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 8,
    "shared_expert_intermediate_size": 8,
}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 4}
SIGLIP = {**TOWER, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8}
QWEN_TOWER = {**TOWER, "depth": 1, "num_heads": 2, "out_hidden_size": 32}
TIED = {"tie_word_embeddings": True}
MODELS = {
    "pythia": ("GPTNeoXForCausalLM", TEXT),
    "gemma3": ("Gemma3ForCausalLM", GROUPED),
    "gemma3-vision": (
        "Gemma3ForConditionalGeneration",
        {"text_config": GROUPED, "vision_config": SIGLIP, "mm_tokens_per_image": 4},
    ),
    "qwen3.5": ("Qwen3_5ForCausalLM", QWEN | TIED),
    "qwen3.5-vision": (
        "Qwen3_5ForConditionalGeneration",
        {"text_config": QWEN | TIED, "vision_config": QWEN_TOWER, **TIED},
    ),
    "qwen3.5-moe": ("Qwen3_5MoeForCausalLM", QWEN_MOE),
    "qwen3.5-moe-vision": (
        "Qwen3_5MoeForConditionalGeneration",
        {"text_config": QWEN_MOE, "vision_config": QWEN_TOWER},
    ),
}
EXAMPLE = example_for(4, 8)


def shrunk(name):
    class_name, settings = MODELS[name]
    model_class = getattr(transformers, class_name)
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**copy.deepcopy(settings)))
    # No two tensors may be equal, or one could pass for the other.
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
    return model


def saved(model, folder, change=None):
    """`change` makes other stored tensors of those that transformers has written."""
    if not dist.is_initialized() or dist.get_rank() == 0:
        model.save_pretrained(folder, max_shard_size="1GB" if change else "30KB")
        if change:
            tensors = {
                name: weight.contiguous() for name, weight in change(tensors_in(folder)).items()
            }
            save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    if dist.is_initialized():
        dist.barrier()
    return folder


def loaded_in_shards(source, parallel):
    """As `train` loads it."""
    model, fill = source.unsplit(LoraOptions(), print)
    parallelize_and_fill(model, EXAMPLE, parallel, Options("cpu"), fill)
    return model


def tensors_in(folder):
    files = folder.glob("*.safetensors")
    return {name: weight.clone() for file in files for name, weight in load_file(file).items()}


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_loads_as(folder, model):
    """Plain transformers finds all that it wants in the folder, no more, and the model's values."""
    loaded, report = type(model).from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    assert_same_weights(model, loaded)


def assert_same_weights(model, reference):
    expected = reference.state_dict()
    assert list(model.state_dict()) == list(expected)
    for name, tensor in model.state_dict().items():
        assert_same(tensor, expected[name], rtol=0, atol=0, msg=name)


def load_counting_bytes(folder, parallel, **options):
    counts, read = [], sw._C.read_own_slices
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sw._C, "read_own_slices", lambda *arguments: counts.append(read(*arguments)))
        return sw.from_pretrained(folder, EXAMPLE, parallel, **options), sum(counts)


@pytest.mark.parametrize(
    ("name", "parallel"),
    [
        ("pythia", "fsdp=2,tp=2"),
        ("pythia", "pp=2,tp=2"),
        ("gemma3", "pp=2,fsdp=2"),
        ("gemma3-vision", "fsdp=2,tp=2"),
        ("gemma3-vision", "pp=2,fsdp=2"),
        ("qwen3.5", "pp=2,fsdp=2"),
        ("qwen3.5-vision", "fsdp=2,tp=2"),
        ("qwen3.5-moe", "fsdp=2,tp=2,ep=2"),
        ("qwen3.5-moe-vision", "pp=2,fsdp=2,ep=2"),
    ],
)
@on_ranks(4)
def test_a_folder_is_read_in_slices_and_written_as_it_came(name, parallel, tmp_path):
    source = saved(shrunk(name).bfloat16(), tmp_path / "source")
    model, bytes_read = load_counting_bytes(source, parallel)
    stored = tensors_in(source)
    assert bytes_read < 0.5 * sum(tensor.nbytes for tensor in stored.values())
    assert_loads_as(source, model)
    with pytest.MonkeyPatch.context() as patch:
        # So that ranks share tensors, as they do those of a real model.
        patch.setattr(slabs, "SLAB_BYTES", 2000)
        sw.save_pretrained(model, tmp_path / "out", dtype="source", max_shard_bytes=40_000)
    assert_identical(tensors_in(tmp_path / "out"), stored)
    assert_loads_as(tmp_path / "out", model)


@pytest.mark.parametrize("name", ["pythia", "gemma3-vision", "qwen3.5-moe"])
def test_a_model_from_a_config_is_written_as_transformers_would(name, tmp_path):
    model = shrunk(name)
    sw.save_pretrained(model, tmp_path / "ours")
    assert_identical(tensors_in(tmp_path / "ours"), tensors_in(saved(model, tmp_path / "theirs")))


@on_ranks(2)
def test_a_text_model_takes_its_part_of_a_vision_language_folder(tmp_path):
    source = saved(shrunk("qwen3.5-moe-vision"), tmp_path / "source")
    text = {name: weight for name, weight in tensors_in(source).items() if ".visual." not in name}
    for model_class in (transformers.AutoModelForCausalLM, transformers.Qwen3_5MoeForCausalLM):
        model = sw.from_pretrained(source, EXAMPLE, "fsdp=2,ep=2", model_class=model_class)
        sw.save_pretrained(model, tmp_path / "out")
        assert_identical(tensors_in(tmp_path / "out"), text)
        assert_loads_as(tmp_path / "out", model)


@pytest.mark.parametrize("names", [["lm_head.weight"], ["lm_head.weight", "embed_tokens.weight"]])
@on_ranks(2)
def test_a_tied_weight_keeps_the_names_that_it_was_stored_under(names, tmp_path):
    def without_prefix(tensors):
        tied = tensors.pop("model.embed_tokens.weight")
        renamed = {name.removeprefix("model."): weight for name, weight in tensors.items()}
        return renamed | {name: tied.clone() for name in names}

    source = saved(build("llama-9-heads"), tmp_path / "source", without_prefix)
    model = sw.from_pretrained(source, parallel="pp=2")
    sw.save_pretrained(model, tmp_path / "out")
    assert_identical(tensors_in(tmp_path / "out"), tensors_in(source))
    assert_loads_as(tmp_path / "out", model)


class Negate(loading.ConversionOps):
    def convert(self, input_dict, source_patterns, target_patterns, **keywords):
        (tensors,) = input_dict.values()
        return {target_patterns[0]: -tensors[0]}


@pytest.mark.parametrize("parallel", ["fsdp=2,tp=2", "pp=2,tp=2"])
@on_ranks(4)
def test_any_registered_conversion_is_followed(parallel, tmp_path):
    converters = [
        (
            "mlp.joint.weight",
            ["mlp.gate_proj.weight", "mlp.up_proj.weight"],
            [loading.Transpose(), loading.Interleave(0), loading.Chunk(0)],
        ),
        ("mlp.down.weight", "mlp.down_proj.weight", [loading.Transpose()]),
        (["left.weight", "right.weight"], "o_proj.weight", [loading.Concatenate(1)]),
        ("query.weight", "q_proj.weight", [loading.Interleave(0, inverse=True)]),
        ("negated.weight", "v_proj.weight", [Negate()]),
    ]

    def other_tensors(tensors):
        for layer in ("model.layers.0", "model.layers.1"):
            for old in ("gate_proj", "up_proj", "down_proj"):
                del tensors[f"{layer}.mlp.{old}.weight"]
            for old in ("q_proj", "v_proj", "o_proj"):
                del tensors[f"{layer}.self_attn.{old}.weight"]
            shapes = {"mlp.joint": (32, 112), "mlp.down": (56, 32), "self_attn.query": (32, 32)}
            shapes |= {"self_attn.left": (32, 5), "self_attn.right": (32, 27)}
            shapes |= {"self_attn.negated": (16, 32)}
            tensors |= {f"{layer}.{new}.weight": torch.randn(size) for new, size in shapes.items()}
        return tensors

    source = saved(build("llama"), tmp_path / "source", other_tensors)
    mapping = [loading.WeightConverter(*fields) for fields in converters]
    conversion_mapping.register_checkpoint_conversion_mapping("LlamaForCausalLM", mapping)
    try:
        model = sw.from_pretrained(source, EXAMPLE, parallel)
        assert_loads_as(source, model)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(slabs, "SLAB_BYTES", 2000)
            sw.save_pretrained(model, tmp_path / "out")
        assert_loads_as(tmp_path / "out", model)
    finally:
        del conversion_mapping._checkpoint_conversion_mapping_cache["LlamaForCausalLM"]
    # What was computed cannot be put back, and goes under its name in memory.
    expected = {
        name.replace("negated", "v_proj"): -weight if "negated" in name else weight
        for name, weight in tensors_in(source).items()
    }
    assert_identical(tensors_in(tmp_path / "out"), expected)


def rearranged(tensor, draw):
    dim = draw.randrange(tensor.dim())
    extent = tensor.shape[dim]
    divisor = draw.choice([size for size in range(1, 13) if tensor.numel() % size == 0])
    at, step, other = draw.randrange(extent), draw.randint(1, 3), draw.randrange(tensor.dim())
    changes = [
        lambda: tensor.reshape(divisor, -1),
        lambda: tensor.reshape(-1, 1, divisor),
        lambda: tensor.transpose(dim, other).contiguous(),
        lambda: tensor.movedim(dim, -1),
        lambda: tensor[(slice(None),) * dim + (slice(at, None, step),)],
        lambda: tensor.select(dim, at - extent).unsqueeze(0),
        lambda: torch.cat(tensor.chunk(step + 1, dim)[::-1], dim - tensor.dim()),
        lambda: torch.cat(tensor.split([at, extent - at], dim)[::-1], dim),
        lambda: torch.stack(tensor.unbind(dim), other),
    ]
    return draw.choice(changes)()


def test_boxes_say_where_each_element_came_from():
    numbers = torch.arange(6 * 8 * 10).view(6, 8, 10)
    for seed in range(150):
        ours, theirs = random.Random(seed), random.Random(seed)
        expected, traced = numbers, numbers.to("meta")
        with BoxTracer({"numbers": traced}) as tracer:
            for _ in range(5):
                traced = rearranged(traced, ours)
        for _ in range(5):
            expected = rearranged(expected, theirs)
        actual = torch.full_like(expected, -1)
        for box in tracer.boxes_of(traced):
            place = actual[tuple(slice(start, start + size) for start, size, _ in box.spans)]
            place += 1 + numbers.as_strided(box.size, box.strides, box.offset)
        assert torch.equal(actual, expected), seed


def test_a_write_through_a_view_leaves_no_boxes():
    tensor = torch.empty(4, 4, device="meta")
    with BoxTracer({"tensor": tensor}) as tracer:
        transposed = tensor.t()
        tensor[0].zero_()
    assert tracer.boxes_of(transposed) is None


def test_a_missing_expert_is_refused(tmp_path):
    def without_one(tensors):
        return {name: weight for name, weight in tensors.items() if "experts.1.w1" not in name}

    with pytest.raises(ValueError, match=r"make no model\.layers\.0\.mlp\.experts\.gate_up_proj"):
        sw.from_pretrained(saved(build("mixtral"), tmp_path, without_one))


def test_weights_that_prepare_adds_or_resizes_are_written_too(tmp_path):
    def with_other_head(model):
        model.lm_head = torch.nn.Linear(32, 7)

    source = saved(shrunk("pythia").bfloat16(), tmp_path / "source")
    model = sw.from_pretrained(source, {"input_ids": EXAMPLE["input_ids"]}, prepare=with_other_head)
    sw.save_pretrained(model, tmp_path / "out")
    stored = tensors_in(tmp_path / "out")
    assert len(stored) == len(tensors_in(source)) + 1
    assert any(
        torch.equal(weight, model.lm_head.weight.full_tensor()) for weight in stored.values()
    )


def in_mixed_dtypes(tensors):
    return {
        name: weight if "A_log" in name else weight.bfloat16() for name, weight in tensors.items()
    }


def test_the_dtype_of_an_export(tmp_path):
    source = saved(shrunk("qwen3.5-vision"), tmp_path / "source", in_mixed_dtypes)
    stored = tensors_in(source)
    assert {weight.dtype for weight in stored.values()} == {torch.float32, torch.bfloat16}
    model = sw.from_pretrained(source, EXAMPLE)
    model.counts = torch.nn.Buffer(counts := torch.tensor([70_001]))
    for dtype, name in [(None, "float32"), ("source", "bfloat16"), (torch.float16, "float16")]:
        sw.save_pretrained(model, tmp_path / "out", dtype=dtype)
        expected = {
            key: weight if dtype == "source" else weight.to(getattr(torch, name))
            for key, weight in stored.items()
        }
        assert_identical(tensors_in(tmp_path / "out"), expected | {"counts": counts})
        config = json.loads((tmp_path / "out/config.json").read_text())
        assert config["dtype"] == config["text_config"]["dtype"] == name
    with pytest.raises(ValueError, match="dtype is one of"):
        sw.save_pretrained(model, tmp_path / "out", dtype=torch.int8)


@on_ranks(4)
def test_every_rank_writes_its_share(tmp_path):
    counts, write = [], os.pwrite
    for parallel in ("dp=4", "pp=2,fsdp=2", None):
        model = build("llama")
        total = sum(parameter.nbytes for parameter in model.parameters())
        model = sw.parallelize(model, make_batch(), parallel) if parallel else model
        counts.clear()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(slabs, "SLAB_BYTES", 4000)
            patch.setattr(os, "pwrite", lambda *args: counts.append(write(*args)) or counts[-1])
            sw.save_pretrained(model, tmp_path)
        assert 0.2 * total < sum(counts) < 0.3 * total
        assert_loads_as(tmp_path, build("llama"))


@on_ranks(2)
def test_plain_tensors_that_differ_are_the_first_ranks(tmp_path):
    model = build("llama")
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(dist.get_rank())
    sw.save_pretrained(model, tmp_path)
    assert_loads_as(tmp_path, build("llama"))


@on_ranks(2)
def test_a_failed_export_stops_all_ranks_and_leaves_the_earlier_one(tmp_path):
    def refuse(*arguments):
        raise OSError("no space left")

    reference = build("llama")
    with torch.no_grad():
        reference.model.norm.weight[3] = 1e5
    model = sw.parallelize(reference, make_batch(), "tp=2")
    out = saved(build("llama"), tmp_path / "out")
    names = sorted(os.listdir(out))
    with pytest.raises(sw.CheckpointError, match=r"model\.norm\.weight holds 100000.*float16"):
        sw.save_pretrained(model, out, dtype=torch.float16)
    with pytest.raises(sw.CheckpointError, match="another dtype"):
        sw.save_pretrained(model, out, dtype=[None, torch.bfloat16][dist.get_rank()])
    with pytest.MonkeyPatch.context() as patch:
        if dist.get_rank() == 1:
            patch.setattr(weight_files, "_write_at", refuse)
        with pytest.raises(sw.CheckpointError, match=r"no space left \(on rank 1\)"):
            sw.save_pretrained(model, out)
    with pytest.MonkeyPatch.context() as patch:
        (own := tmp_path / f"host-{dist.get_rank()}").mkdir()
        patch.chdir(own)
        with pytest.raises(sw.CheckpointError, match="must share the folder"):
            sw.save_pretrained(model, "out")
    dist.barrier()
    assert sorted(os.listdir(out)) == names
    assert not os.listdir(own)
    assert_loads_as(out, build("llama"))


@on_ranks(2)
def test_a_checkpoint_remembers_the_stored_names_and_the_vision_tower(tmp_path):
    from shardwright._cli import arguments, checkpoints

    source = saved(shrunk("qwen3.5-moe-vision"), tmp_path / "source")
    model = loaded_in_shards(find_model(str(source), "bytes"), "fsdp=2")
    sw.save({"model": model}, tmp_path / "saved")
    sw.load({"model": model}, tmp_path / "saved")
    sw.save_pretrained(model, tmp_path / "direct", dtype="source")
    out = tmp_path / f"out-{dist.get_rank()}"
    words = ["checkpoint", "export", str(tmp_path / "saved"), "--out", str(out)]
    assert checkpoints.run_checkpoint_command(arguments.parse_arguments(words)) == 0
    for folder in (out, tmp_path / "direct"):
        assert_identical(tensors_in(folder), tensors_in(source))
        assert_loads_as(folder, shrunk("qwen3.5-moe-vision"))
    assert sorted(os.listdir(out)) == ["config.json", "generation_config.json", "model.safetensors"]


def test_pickled_weights_keep_their_names_and_dtype(tmp_path):
    stored = tensors_in(source := saved(shrunk("pythia").half(), tmp_path / "source"))
    for path in source.glob("model*"):
        path.unlink()
    torch.save(stored, source / "pytorch_model.bin")
    found = find_model(str(source), "bytes")
    sw.save_pretrained(loaded_in_shards(found, "auto"), tmp_path / "out", dtype="source")
    assert_identical(tensors_in(tmp_path / "out"), stored)
