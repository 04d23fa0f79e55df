"""`shardwright run` around a script that trains with TRL."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from commands import launch
from trainer_runs import assert_same_runs, run_script, words_for, write_model

EXAMPLES = Path(__file__).parents[3] / "examples"
SCRIPT = """
    import json, os, random, sys

    source, out, rows, seed = sys.argv[1:]
    os.environ["HF_DATASETS_CACHE"] = f"{out}-cache"

    import datasets, peft, safetensors.torch, torch, transformers, trl
    from transformers import AutoModelForCausalLM

    class Journal(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            with open(f"{out}/journal", "a") as file:
                print(logs.get("loss", logs.get("train_loss")), file=file)

    os.makedirs(out)
    if seed == "draw":
        seed = random.getrandbits(31)
        try:
            AutoModelForCausalLM.from_pretrained(source, device_map="auto")
        except ValueError as error:
            print(error)
        print(datasets.config.HF_DATASETS_CACHE)
    with open(f"{out}/data.jsonl", "w") as file:
        for index in range(12):
            print(json.dumps({"text": f"Row {index}, {seed}. " * (1 + index % 3)}), file=file)
    data = datasets.load_dataset("json", data_files=f"{out}/data.jsonl")["train"]
    data = data.map(lambda row: {"text": row["text"] + open(f"{out}/data.jsonl").read(2)})
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokenizer.add_tokens(["Row"])
    tokenizer.save_pretrained(f"{out}/tokenizer")
    transformers.set_seed(int(seed))
    model = AutoModelForCausalLM.from_pretrained(source)
    model.resize_token_embeddings(len(tokenizer))
    arguments = trl.SFTConfig(
        out, per_device_train_batch_size=int(rows), max_steps=2, logging_steps=1, use_cpu=True,
        bf16=False, learning_rate=0.1, optim="sgd", save_strategy="no", report_to="none",
    )
    trainer = trl.SFTTrainer(
        model, arguments, train_dataset=data, callbacks=[Journal()],
        processing_class=transformers.AutoTokenizer.from_pretrained(f"{out}/tokenizer"),
    )
    kinds = [type(weight).__name__ for weight in model.parameters()]
    trainer.train()
    trainer.save_model()
    torch.save(model.state_dict(), f"{out}/state.pt")
    safetensors.torch.save_file(model.state_dict(), f"{out}/state.safetensors")
    safetensors.torch.save_model(model, f"{out}/whole.safetensors")
    saved = AutoModelForCausalLM.from_pretrained(out, device_map="cpu")
    adapted = peft.get_peft_model(saved, peft.LoraConfig(r=2))
    adapted.save_pretrained(f"{out}/adapter", save_embedding_layers=False)
    peft.PeftConfig.from_pretrained(f"{out}/adapter")
    json.dump({"seed": seed, "kinds": kinds}, open(f"{out}/facts.json", "w"))
"""


def test_a_script_reads_back_what_it_and_its_trainer_have_written(tmp_path):
    source, script = write_model(tmp_path / "model"), tmp_path / "script.py"
    script.write_text(textwrap.dedent(SCRIPT))
    split, alone = tmp_path / "split", tmp_path / "alone"
    options = ["--nproc", "2", "--device", "cpu", "--parallel", "fsdp=2", "--global-batch", "3"]
    result = subprocess.run(
        [sys.executable, "-m", "shardwright", "run", *options, script, source, split, "1", "draw"],
        env=os.environ | {"CI": "1", "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("remove device_map='auto' from from_pretrained") == 1
    assert result.stdout.count(f"{split}-cache") == 1
    assert "no transformers.Trainer" not in result.stderr
    assert "hashed" not in result.stderr
    facts = json.loads((split / "facts.json").read_text())
    # Only the embedding and the head, which it has resized, were in memory before the split.
    assert facts["kinds"] == ["Parameter", *["UnreadTensor"] * 19, "Parameter"]

    run_script(script, source, alone, 3, facts["seed"])
    names = [sorted(path.relative_to(out) for path in out.rglob("*")) for out in (split, alone)]
    assert names[0] == names[1]
    losses = [list(map(float, (out / "journal").read_text().split())) for out in (split, alone)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    expected = load_file(alone / "model.safetensors")
    for name in ("model", "state", "whole"):
        torch.testing.assert_close(load_file(split / f"{name}.safetensors"), expected)
    torch.testing.assert_close(dict(torch.load(split / "state.pt")), expected)


IN_TURN = """
    import json, runpy, sys

    for sys.argv in json.loads(sys.argv[1]):
        runpy.run_path(sys.argv[0], run_name="__main__")
"""


def test_each_trainer_gives_under_run_what_it_gives_alone(tmp_path):
    kinds = ["trainer", "seq2seq", "sft", "dpo", "kto", "reward", "grpo"]
    sources = {name: write_model(tmp_path / name, name) for name in ("llama", "t5")}

    def words(kind, output, rows):
        source = sources["t5" if kind == "seq2seq" else "llama"]
        script, *others = words_for(kind, source, tmp_path / output / kind, rows, {"max_steps": 2})
        return list(
            map(str, [script.with_stem("grpo_script") if kind == "grpo" else script, *others])
        )

    (script := tmp_path / "in_turn.py").write_text(textwrap.dedent(IN_TURN))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CI", "1")
        patch.setenv("HF_HUB_OFFLINE", "1")
        split = json.dumps([words(kind, "split", 2) for kind in kinds])
        launch("run", "--nproc", 2, "--device", "cpu", script, split)
    for kind in kinds:
        run_script(*words(kind, "alone", 4))
        assert_same_runs(tmp_path / "split" / kind, tmp_path / "alone" / kind)


@pytest.mark.parametrize("name", ["sft", "dpo"])
def test_an_example_is_short_and_trains_without_us(tmp_path, name):
    text = (EXAMPLES / f"{name}.py").read_text()
    assert len(text.splitlines()) < 40
    assert "shardwright" not in text.lower()
    source = write_model(tmp_path / "model")
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\\n{% endfor %}"
    prompt = "{% if add_generation_prompt %}assistant: {% endif %}"
    (source / "chat_template.jinja").write_text(template + prompt)
    words = ["--model", source, "--output_dir", tmp_path / "out", "--learning_rate", 0.01]
    log = run_script(EXAMPLES / f"{name}.py", *words)["trainer"].state.log_history
    assert log[-2]["loss"] < 0.9 * log[0]["loss"]
    assert (tmp_path / "out" / "model.safetensors").is_file()
