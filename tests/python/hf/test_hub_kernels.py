"""`train()` and `eval()` choose a loaded model's kernels anew, but not a parallelized one's."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import shardwright as sw
from checks import assert_same
from models import build, make_batch
from ranks import on_ranks
from training import check_step, settings


@on_ranks(2)
def change_modes(folder):
    model, reference = (AutoModelForCausalLM.from_pretrained(folder) for _ in range(2))
    assert model.use_kernels
    batch = make_batch()
    sw.parallelize(model, batch, "pp=2", cuts=["model.layers.1.input_layernorm"])
    check_step(model.train(), reference.train(), batch)
    with torch.no_grad():
        assert_same(model.eval()(**batch).logits, reference.eval()(**batch).logits)
    with pytest.raises(RuntimeError, match="Choose them before parallelize"):
        model.use_kernels = False


def test_a_layer_stays_in_its_stage_in_either_mode(tmp_path):
    build("llama").save_pretrained(tmp_path)
    change_modes(folder=tmp_path)


def test_a_loaded_model_on_meta_can_be_planned(tmp_path):
    build("llama").save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path).to("meta")
    with settings(device_num=2, global_rank=0):
        sw.parallelize(model, make_batch(), "fsdp=2", device_type="cpu")
    assert sw.dry_run_of(model).collectives
