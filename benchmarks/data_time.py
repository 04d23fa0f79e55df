"""The CPU time of preparing chats at a usual size, and at ten times the turns or the chats."""

import json
import random
import statistics
import tempfile
import time
from pathlib import Path

import torch.distributed as dist

from shardwright._data.corpus import Corpus, CorpusOptions
from shardwright._hf.causal_lm import byte_tokenizer
from timing import say

ROUNDS = 3
# Each case has its chats and their turns at the usual size and at the larger, and a row's length.
CASES = {
    "turns": ((1, 200), (1, 2000), 10**7),
    "split_turns": ((1, 200), (1, 2000), 2048),
    "chats": ((500, 6), (5000, 6), 2048),
}
# As those of reasoning models do, it renders the last reply differently.
_TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}>{{ '<think></think>' if loop.last }}"
    "{{ message.content | trim }}<|end|>{% endfor %}{{ '<assistant>' if add_generation_prompt }}"
)


def _write_chats(path: Path, chats: int, turns: int) -> None:
    draw = random.Random(0)
    words = ["".join(draw.choices("abcdefghij", k=draw.randint(1, 9))) for _ in range(5000)]
    with path.open("w") as file:
        for _ in range(chats):
            messages = [
                {"role": role, "content": " ".join(draw.choices(words, k=draw.randint(1, 40)))}
                for role in ["user", "assistant"] * (turns // 2)
            ]
            print(json.dumps({"messages": messages}), file=file)


def _cpu_seconds(size: tuple[int, int], seq_len: int) -> float:
    tokenizer = byte_tokenizer(257)
    tokenizer.chat_template = _TEMPLATE
    with tempfile.TemporaryDirectory() as folder:
        _write_chats(path := Path(folder, "chats.jsonl"), *size)
        started = time.process_time()
        Corpus([path], CorpusOptions(data_cache=Path(folder, "cache")), tokenizer, 257, seq_len)
        return time.process_time() - started


def tenfold_chats() -> dict[str, float]:
    if dist.get_rank() > 0:
        return {}
    # The first call compiles the template.
    _cpu_seconds((1, 2), 2048)
    say("\nPreparing chats, from the file to the samples, in CPU time")
    ratios = {}
    for name, (*sizes, seq_len) in CASES.items():
        rounds = [[_cpu_seconds(size, seq_len) for size in sizes] for _ in range(ROUNDS)]
        seconds = list(map(statistics.median, zip(*rounds, strict=True)))
        for (chats, turns), taken in zip(sizes, seconds, strict=True):
            say(f"{chats:>5} chats of {turns:>4} turns, in rows of {seq_len:,}: {taken:.3f} s")
        ratios[f"tenfold_{name}_time"] = seconds[1] / seconds[0]
    return ratios
