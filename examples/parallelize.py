"""Trains a small Llama on all ranks: torchrun --nproc-per-node 2 examples/parallelize.py"""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import shardwright as sw

settings: dict[str, Any] = {"hidden_size": 64, "intermediate_size": 192, "num_attention_heads": 4}
model = AutoModelForCausalLM.from_config(
    LlamaConfig(vocab_size=256, num_hidden_layers=2, **settings)
)
text = b"Every rank passes the same batch, and each does its share of it."
ids = torch.tensor(list(text)).view(4, -1)
batch = {"input_ids": ids, "labels": ids}

model = sw.parallelize(model, batch, parallel="auto,dp=1")
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
for step in range(20):
    loss = sw.forward_backward(model, batch, micro_batch=2)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss:.3f}")
