"""Each recipe fits its cluster, and the laptop's gives what TRL's SFTTrainer gives."""

import json
import runpy
from pathlib import Path

import datasets
import peft
import pytest
import torch
import trl
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from commands import command_on_ranks, metrics_in
from models import build
from ranks import fork_server
from shardwright._cli.arguments import parse_arguments
from shardwright._cli.typed_options import corpus_options
from shardwright._data.corpus import Corpus
from shardwright._data.passes import Passes

ROOT = Path(__file__).parents[3]
RECIPES = {path.stem: path for path in sorted((ROOT / "recipes").glob("*.toml"))}
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def shape(kind, width, inner, blocks, heads, key_heads, vocabulary, **others):
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": blocks}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": key_heads}
    sizes |= {"vocab_size": vocabulary, "max_position_embeddings": 131072, "dtype": "bfloat16"}
    return AutoConfig.for_model(kind, **sizes, **others)


# By the size in a recipe's name, its model's published shape.
SHAPES = {
    "lora": shape("llama", 576, 1536, 30, 9, 3, 49152, tie_word_embeddings=True),
    "8b": shape("llama", 4096, 14336, 32, 32, 8, 128256),
    "70b": shape("llama", 8192, 28672, 80, 64, 8, 128256),
    "30b": shape("qwen3_moe", 2048, 6144, 48, 32, 4, 151936, head_dim=128, num_experts=128),
}
SHAPES["135m"] = SHAPES["lora"]


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_fits_its_cluster(here, capsys, name):
    options = parse_arguments(["train", "--config", str(RECIPES[name]), "--out", "run"])
    assert options.nproc in (None, int(options.cluster.partition(":")[2]))
    SHAPES[name.rpartition("-")[2]].to_json_file("config.json")
    assert here("plan", "--config", RECIPES[name], "--model", "config.json", "--json") == 0
    answer = json.loads(capsys.readouterr().out)
    assert answer["fits"]
    if name == "qlora-8b":
        # Each of 7 billion weights has 4.5 bits. Two tables are in bf16, and both may be gathered.
        stored, table = 6.98e9 * 4.5 / 8, 128256 * 4096 * 2
        assert stored + 2 * table < answer["memory_bytes"]["weights"] < stored + 4.5 * table


def _fine_tune_with_trl(folder, options):
    """It starts from the run's first adapters, and gets the run's samples in their order."""
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    corpus = Corpus([folder / "chats.json"], corpus_options(options), tokenizer, 49152, 512)
    order = Passes(corpus, options.seed)
    samples = [order[position] for position in range(options.steps * options.global_batch)]
    base = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    model = peft.PeftModel.from_pretrained(base, folder / "first/model", is_trainable=True)
    settings = trl.SFTConfig(
        folder / "trl",
        per_device_train_batch_size=options.global_batch,
        max_steps=options.steps,
        learning_rate=options.lr,
        lr_scheduler_type="constant",
        weight_decay=options.weight_decay,
        train_sampling_strategy="sequential",
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        bf16=False,
    )
    trainer = trl.SFTTrainer(
        model,
        settings,
        train_dataset=datasets.Dataset.from_list(samples),
        processing_class=tokenizer,
    )
    trainer.train()
    (folder / "trl.json").write_text(json.dumps(trainer.state.log_history[:-1]))


def held_out_loss(model, tokenizer):
    total = count = 0
    for record in json.loads(Path("held-out.json").read_text()):
        question, reply = (turn["value"] for turn in record["conversations"])
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        start, ids = len(tokenizer.encode(prompt)), tokenizer.encode(prompt + reply + "<|im_end|>")
        with torch.no_grad():
            logits = model(torch.tensor([ids])).logits[0, start - 1 : -1]
        total += torch.nn.functional.cross_entropy(
            logits, torch.tensor(ids[start:]), reduction="sum"
        )
        count += len(ids) - start
    return float(total / count)


def _check_laptop_recipe(here, model, most_characters):
    runpy.run_path(ROOT / "examples/make_chats.py")
    for name, count in (("chats.json", 12), ("held-out.json", 4)):
        records = json.loads(Path(name).read_text())
        short = [own for own in records if len(own["conversations"][1]["value"]) < most_characters]
        Path(name).write_text(json.dumps(short[:count]))
    words = ["train", "--config", str(RECIPES["laptop-lora"]), "--model", model, "--no-packing"]
    words += ["--lr-schedule", "constant", "--warmup-steps", "0", "--peak-flops", "1e11"]
    first = ["--steps", 1, "--global-batch", 1, "--lr", 0, "--nproc", 1, "--cluster", "cpu"]
    assert here(*words, *first, "--out", "first") == 0
    words += ["--steps", "3", "--out", "run"]
    command_on_ranks("dp=2", *words)
    arguments = Path.cwd(), parse_arguments(words)
    (process := fork_server().Process(target=_fine_tune_with_trl, args=arguments)).start()
    process.join()
    for ours, theirs in zip(
        metrics_in("run"), json.loads(Path("trl.json").read_text()), strict=True
    ):
        for name in ("loss", "grad_norm"):
            assert ours[name] == pytest.approx(theirs[name], rel=1e-3)
    after, tokenizer = (
        metrics_in("run")[-1]["eval_loss"],
        AutoTokenizer.from_pretrained("run/model"),
    )
    assert after < metrics_in("first")[-1]["eval_loss"]
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained("run/model", dtype=torch.float32)
    assert held_out_loss(adapted, tokenizer) == pytest.approx(after, rel=1e-4)
    expected = adapted.merge_and_unload().state_dict()
    merging = "train", "--resume", "run", "--nproc", 1, "--merge", "--peak-flops", 1e11
    assert here(*merging) == 0
    # Its weights are rounded to bf16, as the base's are.
    for name, weight in AutoModelForCausalLM.from_pretrained("run/model").state_dict().items():
        assert weight.dtype == torch.bfloat16
        assert (weight == expected[name].bfloat16()).float().mean() > 0.999, name
    assert here(*merging, "--export-dtype", "fp32") == 0
    merged = AutoModelForCausalLM.from_pretrained("run/model")
    assert held_out_loss(merged, tokenizer) == pytest.approx(after, rel=1e-4)


def test_the_laptops_recipe_on_a_small_model(here):
    build("llama", vocab_size=49152).bfloat16().save_pretrained("base")
    AutoTokenizer.from_pretrained(SMOL).save_pretrained("base")
    _check_laptop_recipe(here, "base", 200)


@pytest.mark.sweep(0)
def test_the_laptops_recipe_on_the_real_model(here):
    _check_laptop_recipe(here, SMOL, 200)
