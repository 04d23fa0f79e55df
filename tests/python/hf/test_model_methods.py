"""The methods of a Hugging Face model that need its parameters' memory."""

import copy

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

import shardwright as sw
from checks import whole
from models import VOCABULARY, build, make_batch
from ranks import on_ranks
from trainer_runs import letter_tokenizer


def assert_same_weights(loaded, reference):
    torch.testing.assert_close(loaded.state_dict(), reference.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("layout", ["tp=2", "pp=2", "fully_shard"])
@on_ranks(2)
def test_save_pretrained_exports_the_model(layout, tmp_path):
    model = build("llama")
    if layout == "fully_shard":
        sw.fully_shard(model)
    else:
        sw.parallelize(model, make_batch(), layout)
    copy.deepcopy(model).save_pretrained(tmp_path / "out", max_shard_size="40KB")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert_same_weights(loaded, build("llama"))
    assert loaded.config.architectures == ["LlamaForCausalLM"]
    assert (tmp_path / "out/model.safetensors.index.json").exists()
    with pytest.raises(ValueError, match="cannot follow variant"):
        model.save_pretrained(tmp_path / "other", variant="fp16")

    state = {name: whole(tensor) for name, tensor in model.state_dict().items()}
    if torch.distributed.get_rank() == 0:
        model.save_pretrained(tmp_path / "alone", state_dict=state)
        assert_same_weights(AutoModelForCausalLM.from_pretrained(tmp_path / "alone"), loaded)


@on_ranks(2)
def test_save_pretrained_takes_the_models_own_state_and_keeps_a_tokenizer(tmp_path):
    out = tmp_path / "out-0"
    if torch.distributed.get_rank() == 0:
        (tokenizer := letter_tokenizer()).save_pretrained(tmp_path / "source")
        tokenizer.add_tokens(["<new>"])
        tokenizer.save_pretrained(out)
    model = sw.parallelize(build("llama"), make_batch(), "pp=2")
    model.config.name_or_path = str(tmp_path / "source")
    own_path = tmp_path / f"out-{torch.distributed.get_rank()}"
    model.save_pretrained(own_path, state_dict=model.state_dict())
    assert_same_weights(AutoModelForCausalLM.from_pretrained(out), build("llama"))
    assert "<new>" in (out / "tokenizer.json").read_text()
    changed = model.state_dict() | {"lm_head.weight": 2 * model.lm_head.weight.detach()}
    with pytest.raises(ValueError, match="cannot follow state_dict"):
        model.save_pretrained(out, state_dict=changed)


@on_ranks(2)
def test_save_pretrained_exports_an_adapter(tmp_path):
    def adapted():
        config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
        return peft.get_peft_model(build("llama"), config)

    sw.parallelize(adapted(), make_batch(), "fsdp=2").save_pretrained(tmp_path / "out")
    assert_same_weights(peft.PeftModel.from_pretrained(build("llama"), tmp_path / "out"), adapted())


@on_ranks(2)
def test_resizing_the_embedding_names_the_remedy():
    model = sw.parallelize(build("llama"), make_batch(), "tp=2")
    assert model.resize_token_embeddings(VOCABULARY) is model.get_input_embeddings()
    for arguments in [(VOCABULARY + 1,), (None, 64)]:
        with pytest.raises(RuntimeError, match="before parallelize"):
            model.resize_token_embeddings(*arguments)
