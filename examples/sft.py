"""Fine-tunes a chat model on examples of its replies. It takes all of SFTConfig's options."""

import torch
from datasets import Dataset, load_dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, HfArgumentParser
from trl import SFTConfig, SFTTrainer

parser = HfArgumentParser(SFTConfig)  # type: ignore[arg-type]
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--data", help="a JSON Lines file of chats or texts (default: a few sums)")
parser.set_defaults(output_dir="sft-model", per_device_train_batch_size=2, logging_steps=1)
parser.set_defaults(max_steps=10, bf16=torch.cuda.is_available(), report_to="none")
config, options = parser.parse_args_into_dataclasses()

sums = [
    {
        "prompt": [{"role": "user", "content": f"What is {first} + {second}?"}],
        "completion": [{"role": "assistant", "content": f"Easy! It is {first + second}."}],
    }
    for first in range(10)
    for second in range(10)
]
data = load_dataset("json", data_files=options.data)["train"] if options.data else None

trainer = SFTTrainer(
    AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32),
    args=config,
    train_dataset=data or Dataset.from_list(sums),
    processing_class=AutoTokenizer.from_pretrained(options.model),
)
trainer.train()
trainer.save_model()
