"""What the manual's examples take for granted: files, and the names that they use."""

import json
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from transformers import AutoModelForCausalLM

import shardwright as sw
from checks import S0, R, counting, line, spread, square
from models import build, make_batch

FILES = ["my-model", "config.json", "path", "corpus.jsonl", "corpus", "more", "held-out.jsonl"]
FILES += ["pairs.jsonl", "chats.jsonl", "template.jinja"]


def write_files(folder):
    import pyarrow
    import pyarrow.parquet

    from shardwright._hf.causal_lm import byte_tokenizer

    model = build("llama", vocab_size=257, hidden_size=64, max_position_embeddings=8192)
    model.save_pretrained(folder / "my-model")
    byte_tokenizer(257).save_pretrained(folder / "my-model")
    model.config.to_json_file(folder / "config.json")
    build("mixtral").save_pretrained(folder / "path" / "to" / "mixtral")
    build("deepseek", vocab_size=257).save_pretrained(folder / "path" / "to" / "deepseek")
    records = [{"text": f"Document {index} is short. " * (index % 7 + 1)} for index in range(60)]
    for name in ("corpus.jsonl", "held-out.jsonl", "corpus/first.jsonl"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("\n".join(map(json.dumps, records)))
    (folder / "more").mkdir()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), folder / "more" / "a.parquet")
    (folder / "pairs.jsonl").write_text(json.dumps({"question": "When?", "answer": "At noon."}))
    messages = [{"role": "user", "content": "When?"}, {"role": "assistant", "content": "At noon."}]
    (folder / "chats.jsonl").write_text(json.dumps({"messages": messages}))
    (folder / "template.jinja").write_text(
        "{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}"
        "{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
    )
    return folder


def _plain():
    batch = make_batch(8)
    return {"model": build("llama"), "batch": batch, "example_batch": batch, "batches": [batch]}


def _parallel(parallel="dp=2,tp=2"):
    names = _plain()
    sw.parallelize(names["model"], names["batch"], parallel)
    return names


def _with_data():
    lengths = [3 + index % 9 for index in range(70)]
    dataset = [{"input_ids": torch.arange(3, 3 + length)} for length in lengths]
    return _parallel() | {"dataset": dataset, "lengths": lengths}


def _training():
    names = _with_data()
    optimizer = torch.optim.AdamW(names["model"].parameters())
    return names | {
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.ConstantLR(optimizer),
        "loader": sw.BalancedLoader(names["dataset"], names["model"], batch_size=8),
        "step": 100,
    }


def _own_operators():
    library = torch.library.Library("mylib", "FRAGMENT")
    library.define("rms_norm(Tensor rows, Tensor weight) -> Tensor")
    library.define(
        "rms_norm_backward(Tensor outer, Tensor rows, Tensor weight) -> (Tensor, Tensor)"
    )
    library.define("peak(Tensor rows, int dim) -> Tensor")
    return {"library": library, "peak": torch.ops.mylib.peak}


def _layers():
    def layer():
        mlp = nn.ModuleDict({"up": nn.Linear(4, 8), "down": nn.Linear(8, 4)})
        return nn.ModuleDict({"norm": nn.LayerNorm(4), "mlp": mlp})

    return {"model": nn.ModuleDict({"layers": nn.ModuleList([layer()])}), "mesh": square()}


def _pipelined():
    names = _parallel("pp=2,dp=2")
    sw.forward_backward(names["model"], names["batch"])
    return names


def _stage():
    layer = nn.Linear(4, 4)
    return {
        "own_layers": layer,
        "own_table": layer.weight,
        "rank": dist.get_rank(),
        "num_stages": 4,
        "ranks": 4,
        "device": torch.device("cpu"),
        "loss_fn": F.mse_loss,
        "inputs": counting(8, 4),
        "labels": counting(8, 4),
        "losses": [],
    }


def _annotated():
    model = build("llama")
    return {"model": model, "block": model.model.layers[0]}


def _on_meta():
    return {"model_on_meta": build("llama").to("meta"), "batch": make_batch(64)}


class _WithLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = build("llama")
        self.layers = list(self.inner.model.layers)

    def forward(self, ids):
        return self.inner(input_ids=ids, labels=ids)

    def score(self, ids):
        return self.forward(ids).loss


def _for_fully_shard():
    return {"model": _WithLoss(), "mesh": square(), "own_batch": make_batch()["input_ids"]}


def _for_trl():
    import datasets
    import trl

    # TRL would otherwise report the trainer to the Hub.
    os.environ["CI"] = "1"
    model = AutoModelForCausalLM.from_pretrained("my-model")
    args = trl.SFTConfig("run", max_steps=1, use_cpu=True, bf16=False, report_to="none")
    data = datasets.Dataset.from_dict({"text": ["A short text."] * 8})
    return {"trl": trl, "model": model, "args": args, "data": data}


# By example, or else by page, a function that gives its names. The others get those of `_plain`.
_GIVEN = {
    "README": dict,
    "contributing": lambda: {"mesh": line()},
    "docstring": lambda: _plain() | {"mesh": square()},
    "hand-written": _for_fully_shard,
    "hand-written-1": _layers,
    "hand-written-4": _stage,
    "hand-written-5": _stage,
    "operators-1": _own_operators,
    "operators-2": lambda: {
        "kernel": torch.mm,
        "x": spread(counting(8, 4), line(), [S0]),
        "weight": spread(counting(4, 4), line(), [R]),
    },
    "pipelines-2": _pipelined,
    "planner-2": _annotated,
    "planner-3": _on_meta,
    "resuming": _training,
    "speed-1": _parallel,
    "speed-2": lambda: _plain() | {"backend": "eager"},
    "tensors": lambda: {"mesh": square()},
    "trainer": _for_trl,
    "uneven-documents-1": _with_data,
    "uneven-documents-3": lambda: {
        "costs": range(1, 17),
        "ranks_now": [*range(8)] * 2,
        "sizes": [1] * 16,
    },
}


def given_to(example):
    return _GIVEN.get(example, _GIVEN.get(example.rpartition("-")[0], _plain))()
