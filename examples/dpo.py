"""Teaches a chat model to prefer short replies. It takes all of DPOConfig's options."""

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, HfArgumentParser
from trl import DPOConfig, DPOTrainer

parser = HfArgumentParser(DPOConfig)  # type: ignore[arg-type]
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.set_defaults(output_dir="dpo-model", per_device_train_batch_size=2, logging_steps=1)
parser.set_defaults(max_steps=10, bf16=torch.cuda.is_available(), report_to="none")
config, options = parser.parse_args_into_dataclasses()

pairs = [
    {
        "prompt": [{"role": "user", "content": f"What is {first} + {second}?"}],
        "chosen": [{"role": "assistant", "content": f"{first + second}."}],
        "rejected": [{"role": "assistant", "content": f"The sum of those is {first + second}."}],
    }
    for first in range(10)
    for second in range(10)
]

trainer = DPOTrainer(
    AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32),
    ref_model=AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32),
    args=config,
    train_dataset=Dataset.from_list(pairs),
    processing_class=AutoTokenizer.from_pretrained(options.model),
)
trainer.train()
trainer.save_model()
