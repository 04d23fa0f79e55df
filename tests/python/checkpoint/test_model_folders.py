"""Every weight is loaded or new on purpose, and every stored tensor is used or printed."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file
from test_pretrained import (
    EXAMPLE,
    assert_identical,
    assert_same_weights,
    loaded_in_shards,
    saved,
    shrunk,
    tensors_in,
)

import shardwright as sw
from checks import assert_same
from commands import metrics_in
from models import SMALL, build
from ranks import on_ranks
from shardwright._hf.causal_lm import byte_tokenizer
from shardwright._job.errors import UsageError
from shardwright._train.model_source import find_model
from shardwright._train.options import LoraOptions

INDEX = "model.safetensors.index.json"
UP = "model.layers.1.mlp.up_proj.weight"
TRAIN = ["train", "--steps", 1, "--seq-len", 16, "--global-batch", 2, "--device", "cpu"]


def llama(**settings):
    return build("llama", vocab_size=257, **settings)


def edit_json(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


def assert_refused(folder, message):
    with pytest.raises(ValueError, match=message):
        sw.from_pretrained(folder, EXAMPLE)
    with pytest.raises(UsageError, match=message):
        find_model(str(folder), "bytes")


def assert_loaded(folder, reference):
    assert_same_weights(sw.from_pretrained(folder, EXAMPLE), reference)
    source = find_model(str(folder), "bytes")
    assert_same_weights(source.load(LoraOptions()), reference)
    assert_same_weights(model := loaded_in_shards(source, "auto"), reference)
    return model


def as_pickle(folder):
    torch.save(tensors_in(folder), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def without(part):
    return lambda tensors: {name: value for name, value in tensors.items() if part not in name}


@pytest.mark.parametrize(
    ("rename", "is_pickled"),
    [
        (lambda name: f"_orig_mod.{name}", False),
        (lambda name: f"module.{name}", True),
        (lambda name: f"module._orig_mod.module.{name}" if "mlp" in name else name, False),
        (lambda name: name.replace(".mlp", "._orig_mod._checkpoint_wrapped_module.mlp"), False),
    ],
)
def test_what_wrappers_add_to_names_is_taken_off(rename, is_pickled, tmp_path, capsys):
    folder = saved(llama(), tmp_path / "in", lambda old: {rename(name): old[name] for name in old})
    if is_pickled:
        as_pickle(folder)
    sw.save_pretrained(assert_loaded(folder, llama()), tmp_path / "out")
    assert_identical(tensors_in(tmp_path / "out"), llama().state_dict())
    assert str(folder) not in "".join(capsys.readouterr())


@pytest.mark.parametrize("is_pickled", [False, True])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (without("layers.1.mlp"), f"stores no .*{UP}"),
        (without("lm_head"), "stores no lm_head.weight"),
        (lambda old: {f"net.{name}": old[name] for name in old}, "stores no .* does store net"),
        (lambda old: old | {UP: old[UP].T}, f"{UP} has the shape"),
        (lambda old: old | {f"module.{UP}": -old[UP]}, "twice"),
        (lambda old: old | {UP.removeprefix("model."): -old[UP]}, "twice"),
        (lambda old: old | {UP: (old[UP] * 99).to(torch.int8)}, f"{UP} is stored as torch.int8"),
        (lambda old: old | {UP: old[UP].to(torch.float8_e4m3fn)}, f"{UP} .*dequantize"),
        (lambda old: old | {f"{UP}_scale": torch.ones(1)}, f"{UP}_scale beside"),
        (lambda old: old | {UP: torch.ones(896, 1, dtype=torch.uint8)}, f"{UP} has the shape"),
    ],
)
def test_weights_that_do_not_make_the_model_are_refused(change, message, is_pickled, tmp_path):
    saved(llama(), tmp_path, change)
    if is_pickled:
        as_pickle(tmp_path)
    assert_refused(tmp_path, message)


def test_a_missing_buffer_or_tied_weight_is_refused(tmp_path):
    folder = saved(build("deepseek", vocab_size=257), tmp_path / "a", without("correction_bias"))
    assert_refused(folder, "stores no .*e_score_correction_bias")
    folder = saved(llama(tie_word_embeddings=True), tmp_path / "b", without("embed_tokens"))
    assert_refused(folder, "stores no model.embed_tokens.weight")
    folder = saved(llama(), tmp_path / "c")
    edit_json(folder / "config.json", lambda old: old | {"tie_word_embeddings": True})
    assert_refused(folder, "values of its own")


def test_a_tied_weight_that_is_stored_twice_counts_as_used(tmp_path, capsys):
    def with_head(tensors):
        return tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}

    sw.from_pretrained(saved(llama(tie_word_embeddings=True), tmp_path, with_head), EXAMPLE)
    assert "not used" not in capsys.readouterr().err


def test_a_class_cannot_excuse_its_untied_head(tmp_path, monkeypatch):
    patterns = ["lm_head.weight"]
    monkeypatch.setattr(transformers.LlamaForCausalLM, "_keys_to_ignore_on_load_missing", patterns)
    assert_refused(saved(llama(), tmp_path, without("lm_head")), "stores no lm_head.weight")


def test_packed_weights_are_dequantized_or_refused(tmp_path, here, capsys):
    def packed(tensors):
        for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
            experts, inputs, outputs = tensors.pop(name).shape
            # Each half of a byte stands for 1.0, and each scale for a quarter.
            shape = experts, outputs, inputs // 32
            tensors[f"{name}_blocks"] = torch.full((*shape, 16), 0x22, dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.full(shape, 125, dtype=torch.uint8)
        return tensors

    def folder_for(method, change):
        model = build("gpt-oss", "eager", vocab_size=257, intermediate_size=32)
        folder = saved(model, tmp_path, change)
        settings = {"quantization_config": {"quant_method": method, "bits": 4}}
        edit_json(folder / "config.json", lambda old: old | settings)
        return folder

    assert_refused(folder_for("awq", packed), "is quantized")
    words = [*TRAIN, "--model", tmp_path, "--tokenizer", "bytes", "--lr", 0, "--out", "run"]
    folder_for("mxfp4", lambda tensors: without("q_proj")(packed(tensors)))
    assert here(*words) == 2
    assert "stores no model.layers.0.self_attn.q_proj" in capsys.readouterr().err
    with pytest.raises(ValueError, match="is quantized"):
        sw.from_pretrained(folder_for("mxfp4", packed), EXAMPLE)
    assert here(*words) == 0
    trained = transformers.AutoModelForCausalLM.from_pretrained("run/model")
    assert trained.model.layers[1].mlp.experts.down_proj.unique().tolist() == [0.25]


def test_unused_tensors_are_printed_and_exported(tmp_path, capsys):
    extra = {"draft.weight": torch.randn(3, 2), "mask_value": torch.tensor(-1e9)}
    folder = saved(llama(), tmp_path / "in", lambda old: old | extra)
    save_file(extra, folder / "stale.safetensors")
    model = sw.from_pretrained(folder, EXAMPLE)
    printed = capsys.readouterr().err
    assert all(name in printed for name in [*extra, "stale.safetensors"])
    config = transformers.AutoConfig.from_pretrained(folder, num_hidden_layers=1)
    shorter = sw.from_pretrained(folder, EXAMPLE, config=config)
    assert UP in capsys.readouterr().err
    shutil.rmtree(folder)

    sw.save_pretrained(model, tmp_path / "out", dtype=torch.float16)
    expected = {name: value.half() for name, value in (llama().state_dict() | extra).items()}
    assert_identical(tensors_in(tmp_path / "out"), expected | {"mask_value": extra["mask_value"]})
    sw.save_pretrained(shorter, tmp_path / "out")
    assert tensors_in(tmp_path / "out").keys() == shorter.state_dict().keys()


@on_ranks(2)
def test_a_head_that_the_class_adds_is_new(tmp_path):
    import peft

    def with_lora(model):
        return peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", r=2))

    reference, batch = llama(pad_token_id=1), {"input_ids": EXAMPLE["input_ids"]}
    options = {"model_class": transformers.AutoModelForSequenceClassification}
    folder = saved(reference, tmp_path / "whole")
    model = sw.from_pretrained(folder, batch, "fsdp=2", **options)
    assert_same_weights(model.model, reference.model)
    assert 0.01 < model.score.weight.full_tensor().std() < 0.04
    model = sw.from_pretrained(folder, batch, "fsdp=2", prepare=with_lora, **options)
    assert_same(model.model.model.norm.weight, reference.model.norm.weight)
    assert 0.01 < model.model.score.modules_to_save.default.weight.full_tensor().std() < 0.04
    folder = saved(reference, tmp_path / "holed", without("layers.1.mlp"))
    with pytest.raises(ValueError, match=f"stores no .*{UP}"):
        sw.from_pretrained(folder, batch, "fsdp=2", **options)


def test_what_is_new_is_printed(tmp_path, capsys):
    config = transformers.BertConfig(**SMALL)
    folder = saved(transformers.BertForMaskedLM(config), tmp_path / "bert")
    model_class = transformers.BertForSequenceClassification
    sw.from_pretrained(folder, model_class=model_class)
    new, unused = (line for line in capsys.readouterr().err.splitlines() if str(folder) in line)
    assert "New" in new
    assert "bert.pooler.dense.weight" in new
    assert "classifier.bias" in new
    assert "cls.predictions.transform.dense.weight" in unused

    # More layers come from the config, and not from the class.
    config = transformers.AutoConfig.from_pretrained(folder, num_hidden_layers=3)
    with pytest.raises(ValueError, match=r"stores no bert\.encoder\.layer\.2"):
        sw.from_pretrained(folder, model_class=model_class, config=config)
    with pytest.raises(UsageError, match=r"stores no lm_head\.weight"):
        find_model(str(saved(llama().model, tmp_path / "base")), "bytes")


def test_prepare_may_replace_a_weight_but_not_write_into_it(tmp_path, capsys):
    def with_own_values(model):
        model.lm_head = torch.nn.Linear(32, 257)
        model.model.norm.weight.data = torch.full((32,), 3.0)

    folder = saved(llama(), tmp_path, without("lm_head"))
    model = sw.from_pretrained(folder, EXAMPLE, prepare=with_own_values)
    assert_same(model.model.norm.weight, torch.full((32,), 3.0))
    assert "model.norm.weight, lm_head.weight, lm_head.bias" in capsys.readouterr().err

    def with_zero_row(model):
        model.lm_head.weight.data[0].zero_()

    def with_more_tokens(model):
        model.resize_token_embeddings(300, mean_resizing=False)

    for prepare in (with_zero_row, with_more_tokens):
        with pytest.raises(ValueError, match="not read yet"):
            sw.from_pretrained(saved(llama(), tmp_path / "whole"), EXAMPLE, prepare=prepare)


def test_a_buffer_that_prepare_casts_is_still_loaded(tmp_path):
    reference = build("deepseek")
    reference.model.layers[-1].mlp.gate.e_score_correction_bias.fill_(0.5)
    model = sw.from_pretrained(
        saved(reference, tmp_path), EXAMPLE, prepare=torch.nn.Module.bfloat16
    )
    assert_same_weights(model, reference.bfloat16())


def test_an_index_is_checked(tmp_path):
    folder = saved(llama(), tmp_path / "in")
    index = json.loads((folder / INDEX).read_text())
    places, shard = index["weight_map"], index["weight_map"][UP]
    shutil.copy(folder / shard, outside := tmp_path / "other.safetensors")
    save_file({UP: torch.zeros(56, 32)}, folder / "second.safetensors")
    for weight_map, message in [
        (places | {UP: "../other.safetensors"}, "outside its folder"),
        (places | {UP: str(outside)}, "outside its folder"),
        (places | {UP: "gone.safetensors"}, "gone.safetensors, which is missing"),
        (places | {UP: "second.safetensors"}, f"twice.*{UP}"),
        ({name: file for name, file in places.items() if file != shard}, "stores no"),
        (places | {UP: None}, "not an index"),
        ({}, "lists no weights"),
    ]:
        (folder / INDEX).write_text(json.dumps(index | {"weight_map": weight_map}))
        assert_refused(folder, message)


@pytest.mark.parametrize("fault", ["overlap", "tail"])
def test_tensors_must_fill_their_file(fault, tmp_path):
    path = saved(llama(), tmp_path, dict) / "model.safetensors"
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    if fault == "overlap":
        header[UP] = header[UP.replace("up_", "gate_")]
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data[end:] + b"0" * (fault == "tail"))
    assert_refused(tmp_path, "not a whole safetensors file")


def test_a_snapshot_of_links_loads_until_they_dangle(tmp_path):
    blobs = saved(llama(), tmp_path / "blobs")
    (snapshot := tmp_path / "snapshots" / "main").mkdir(parents=True)
    for number, path in enumerate(list(blobs.iterdir())):
        path.rename(blobs / str(number))
        (snapshot / path.name).symlink_to(f"../../blobs/{number}")
    assert_loaded(snapshot, llama())
    for path in snapshot.glob("model*"):
        path.resolve().unlink()
    with pytest.raises(UsageError, match=r"no readable model\.safetensors"):
        find_model(str(snapshot))


@pytest.mark.parametrize("name", ["model.pt", "model-q4.gguf", "checkpoint-5/model.safetensors"])
def test_weights_under_another_name_are_not_taken_for_none(name, tmp_path):
    llama().config.save_pretrained(tmp_path)
    assert find_model(str(tmp_path)).weights is None
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).touch()
    with pytest.raises(UsageError, match=f"has {name}, but no"):
        find_model(str(tmp_path))


def test_an_adapter_is_not_passed_over(tmp_path):
    import peft

    peft.get_peft_model(llama(), peft.LoraConfig(r=2)).save_pretrained(tmp_path)
    assert_refused(tmp_path, "holds a peft adapter")
    assert_refused(saved(llama(), tmp_path), "holds a peft adapter")


def test_trained_weights_need_their_tokenizer(here, capsys):
    saved(llama(), Path("start"))
    words = [*TRAIN, "--model", "start", "--out", "run"]
    tokenizer = byte_tokenizer(256)
    tokenizer.add_special_tokens({"eos_token": "<stop>"})
    tokenizer.save_pretrained("other")
    Path("hollow").mkdir()
    Path("hollow/tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    for more, message in [
        ([], "no tokenizer"),
        (["--tokenizer", "start"], "cannot find the tokenizer"),
        (["--tokenizer", "hollow"], "no vocabulary"),
    ]:
        assert here(*words, *more) == 2
        assert message in capsys.readouterr().err
    assert here(*words, "--tokenizer", "other") == 0
    assert transformers.AutoTokenizer.from_pretrained("run/model").eos_token == "<stop>"
    assert find_model("run/model", "bytes").tokenizer.eos_token == "<|end|>"


@pytest.mark.parametrize(
    ("name", "tower"), [("qwen3.5-vision", "visual"), ("gemma3-vision", "vision_tower")]
)
def test_train_exports_a_vision_tower_as_it_came(name, tower, here, capsys):
    source = saved(original := shrunk(name), Path("start"))
    (source / "preprocessor_config.json").write_text('{"do_resize": false}')
    words = ["--model", "start", "--tokenizer", "bytes", "--lr", 0.01, "--save-every", 1]
    assert here(*TRAIN, *words, "--out", "run") == 0
    assert len(metrics_in("run")) == 1
    before = tensors_in(source)
    assert here("checkpoint", "export", "run", "--out", "named", "--model", "start") == 0
    shutil.rmtree(source)
    assert here("checkpoint", "export", "run", "--out", "later") == 0
    resuming = ["train", "--resume", "run", "--out", "resumed", "--model"]
    # Gemma 3's tower is a part of the model, and so among the weights that a checkpoint gives.
    if tower == "visual":
        assert here(*resuming, "later/config.json") == 2
        assert "for its export, but --model does not give them" in capsys.readouterr().err
    assert here(*resuming, "later") == 0
    for folder in map(Path, ("run/model", "named", "later", "resumed/model")):
        after = tensors_in(folder)
        assert after.keys() == before.keys()
        same = {name for name in before if torch.equal(before[name], after[name])}
        assert {name for name in before if tower in name} <= same
        assert not any("embed_tokens" in name for name in same)
        loaded, report = transformers.AutoModelForImageTextToText.from_pretrained(
            folder, output_loading_info=True
        )
        assert type(loaded) is type(original)
        assert loaded.config.architectures == [type(original).__name__]
        assert not any(report.values())
        assert (folder / "preprocessor_config.json").read_text() == '{"do_resize": false}'
