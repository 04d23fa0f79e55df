"""Data as people have it: each dialect in each container gives the plain chat's tokens."""

import gzip
import io
import json
import os
import shutil

import datasets
import numpy as np
import pyarrow
import pyarrow.feather
import pytest

from chat_templates import QWEN3, TOKENS, TOOLS
from corpora import decoded, open_corpus, tokenizer_with
from data_files import json_lines, parquet, table, write
from shardwright._data import tokens, workers
from shardwright._job.errors import UsageError

pytestmark = pytest.mark.usefixtures("here")

EXCHANGES = [("Add these.\n\n1, 2", "3"), ("Why, o why?", 'It is "so".'), ("Grüße?", "Ja")]
CHATS = [
    {"messages": [{"role": "user", "content": asked}, {"role": "assistant", "content": reply}]}
    for asked, reply in EXCHANGES
]
DIALECTS = {
    "sharegpt": [
        {"conversations": [{"from": "human", "value": asked}, {"from": "gpt", "value": reply}]}
        for asked, reply in EXCHANGES
    ],
    "sharegpt in capitals": [
        {"Conversations": [{"From": "Human", "Value": asked}, {"From": "GPT", "Value": reply}]}
        for asked, reply in EXCHANGES
    ],
    "alpaca": [
        {"instruction": asked.split("\n")[0], "input": asked.partition("\n\n")[2] or None}
        | {"output": reply}
        for asked, reply in EXCHANGES
    ],
    "dolly": [
        {"Instruction": asked.split("\n")[0], "Context": asked.partition("\n\n")[2]}
        | {"Response": reply}
        for asked, reply in EXCHANGES
    ],
}


def zstd(data):
    """It has two frames, as files have that were joined end to end."""
    halves = data[: len(data) // 2], data[len(data) // 2 :]
    return b"".join(pyarrow.compress(half, "zstd", asbytes=True) for half in halves)


def as_cells(records):
    return [
        {name: json.dumps(own) if isinstance(own, list) else own for name, own in record.items()}
        | {"comment": ""}
        for record in records
    ]


def feather(records):
    pyarrow.feather.write_feather(pyarrow.Table.from_pylist(records), file := io.BytesIO())
    return file.getvalue()


def saved(records):
    dataset = datasets.Dataset.from_list(records)
    splits = datasets.DatasetDict(train=dataset, test=dataset.select([0]))
    splits.save_to_disk("saved", num_shards={"train": 2, "test": 1})
    # This leaves its result in the folder.
    datasets.load_from_disk("saved").map(lambda _: {"text": "not the data"})
    return "saved"


CONTAINERS = {
    "jsonl": lambda records: write("a.jsonl", json_lines(records)),
    "json": lambda records: write("a.JSON", json.dumps(records, indent=1).encode("utf-16")),
    "jsonl.zst": lambda records: write("a.jsonl.zst", zstd(json_lines(records).encode())),
    "csv": lambda records: write("a.csv", "Our chats\n\n" + table(as_cells(records), ";")),
    "tsv.zst": lambda records: write("a.tsv.zst", zstd(table(as_cells(records), "\t").encode())),
    "parquet.gz": lambda records: write("a.parquet.gz", gzip.compress(parquet(records))),
    "arrow": lambda records: write("a.arrow", feather(records)),
    "save_to_disk": saved,
}


def samples_in(*words, **options):
    corpus = open_corpus(*words, **options)
    return [
        {name: list(own) for name, own in corpus[index].items()} for index in range(len(corpus))
    ]


def chat_samples(name):
    return samples_in(name, tokenizer=tokenizer_with(QWEN3, TOKENS), seq_len=2000)


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_dialect_gives_its_chats(dialect, container):
    records = DIALECTS[dialect]
    empty = dict.fromkeys(records[0])
    expected = chat_samples(write("plain.jsonl", json_lines(CHATS)))
    assert chat_samples(CONTAINERS[container]([records[0], empty, *records[1:]])) == expected


def test_tools_system_texts_and_histories():
    call = {"name": "ferry", "arguments": {"to": "Oban"}}
    turns = [("human", "When?"), ("function_call", json.dumps(call)), ("observation", "noon")]
    shared = [{"from": speaker, "value": value} for speaker, value in [*turns, ("gpt", "At noon.")]]
    records = [
        {"conversations": shared, "system": "Be brief.", "tools": json.dumps(TOOLS)},
        {"instruction": "And 2?", "output": "Two", "history": [["Say 1.", "One"]]},
    ]
    first = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "When?"},
        {"role": "assistant", "tool_calls": [{"type": "function", "function": call}]},
        {"role": "tool", "content": "noon"},
        {"role": "assistant", "content": "At noon."},
    ]
    texts = zip(["user", "assistant"] * 2, ["Say 1.", "One", "And 2?", "Two"], strict=True)
    second = [{"role": role, "content": text} for role, text in texts]
    plain = [{"messages": first, "tools": TOOLS}, {"messages": second}]
    expected = chat_samples(write("plain.jsonl", json_lines(plain)))
    assert chat_samples(write("a.jsonl", json_lines(records))) == expected


@pytest.mark.parametrize("container", ["jsonl", "csv", "parquet.gz", "save_to_disk"])
def test_tokens_keep_their_labels_and_lose_their_padding(container):
    records = [
        {"input_ids": [5, 6, 7, 0], "labels": [-100, -100, 7, 0], "attention_mask": [1, 1, 1, 0]},
        {"input_ids": [1, 2, 3, 4, 5, 6], "labels": [1, 2, 3, 4, 5, 6], "attention_mask": None},
        {"input_ids": [7, 8], "labels": None, "attention_mask": None},
    ]
    renamed = [{name.replace("input_ids", "tokens"): own[name] for name in own} for own in records]
    other = samples_in(CONTAINERS[container](renamed), "--text-field", "tokens", seq_len=4)
    shutil.rmtree("saved", ignore_errors=True)
    assert (
        samples_in(CONTAINERS[container](records), seq_len=4)
        == other
        == [
            {"input_ids": [5, 6, 7], "labels": [-100, -100, 7]},
            {"input_ids": [1, 2, 3, 4], "labels": [1, 2, 3, 4]},
            {"input_ids": [5, 6], "labels": [5, 6]},
        ]
    )


def test_a_mask_of_the_completion_counts():
    record = {"input_ids": [5, 6, 7], "completion_mask": [0, 0, 1]}
    assert samples_in(write("a.jsonl", json_lines([record])))[0]["labels"] == [-100, -100, 7]


@pytest.mark.parametrize("container", ["jsonl", "parquet.gz"])
def test_nulls_are_left_out_and_counted(container):
    question, reply = CHATS[0]["messages"]
    silent = [question, reply | {"content": None}, question, reply]
    corpus = open_corpus(CONTAINERS[container]([{"messages": None}, {"messages": silent}]))
    assert decoded(corpus, "labels") == ["3<|end|>"]
    assert "a record whose 'messages' holds nothing is left out (once)" in corpus.describe()


@pytest.mark.parametrize("container", ["jsonl", "csv", "parquet.gz"])
def test_no_reply_is_learned_from_half_a_record(container):
    question, reply = CHATS[0]["messages"]
    for whole, *halves in (
        [{"prompt": "A", "completion": "B"}, {"prompt": "C", "completion": None}],
        [{"instruction": "A", "output": "B"}, {"instruction": None, "output": "C"}],
        [CHATS[0], {"messages": None}, {"messages": [question | {"content": None}, reply]}],
    ):
        expected = samples_in(write("whole.jsonl", json_lines([whole])))
        assert samples_in(CONTAINERS[container]([whole, *halves])) == expected


def test_values_of_mixed_types_that_datasets_stores_as_json():
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}, CHATS[1]["messages"][1]]
    name = write("a.jsonl", "\n".join(map(json.dumps, [*CHATS, {"messages": parts}])))
    dataset = datasets.Dataset.from_json(name, cache_dir="arrow-cache")
    dataset.save_to_disk("saved")
    dataset.to_parquet("a.parquet")
    assert chat_samples("saved") == chat_samples("a.parquet") == chat_samples(name)
    write("saved/more.jsonl", json_lines(CHATS))
    assert len(open_corpus("saved")) == 7


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"conversations": [{"from": "gpt4", "value": "Hi"}]}, "from 'gpt4' has a speaker other"),
        ({"conversations": [{"from": "gpt", "text": "Hi"}]}, "has no 'value'"),
        ({"instruction": "Hi", "answer": "Ho"}, "there is no 'output'"),
        ({"instruction": "Hi", "output": "Ho", "history": ["Hi"]}, "a list of pairs"),
        ({"input_ids": [1, 999]}, "has the token 999"),
        ({"input_ids": [1, 2.5]}, "not a list of whole numbers"),
        ({"input_ids": [1, 2, 3], "labels": [2, 3, -100]}, "The model shifts them itself"),
        ({"input_ids": [1, 2, 3], "labels": [1]}, "3 tokens, but 1 of 'labels'"),
        ({"input_ids": [1, 2, 3, 4], "position_ids": [0, 1, 0, 1]}, "packed from several"),
    ],
)
def test_a_wrong_record_is_named(record, message):
    with pytest.raises(UsageError, match=f"a.jsonl, line 1: .*{message}"):
        open_corpus(write("a.jsonl", json_lines([record])))


def test_a_cut_zstandard_file_is_refused():
    with pytest.raises(UsageError, match=r"cannot read a\.jsonl\.zst"):
        open_corpus(write("a.jsonl.zst", zstd(json_lines(CHATS).encode())[:-5]))


def test_training_and_evaluation_take_their_own_splits():
    assert "Files skipped (another split): saved/test" in open_corpus(saved(CHATS)).describe()
    assert len(open_corpus("saved", is_held_out=True)) == len(open_corpus("saved/test")) == 1


def test_a_dataset_of_the_hub(monkeypatch):
    """The library resolves a folder's splits and configs as it does a repository's."""
    write("repository/train.jsonl", json_lines(CHATS))
    write("repository/validation.jsonl", json_lines(CHATS[:2]))
    usual, asked = datasets.load_dataset, []

    def load_dataset(path, name, revision):
        asked.append((path, name, revision))
        return usual("repository", cache_dir="hub-cache")

    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert samples_in("hf://datasets/we/chats") == samples_in("repository/train.jsonl")
    assert len(open_corpus("hf://datasets/we/chats", is_held_out=True)) == 2
    assert len(open_corpus("hf://datasets/we/chats@v2?name=en&split=validation")) == 2
    assert asked[1:] == [("we/chats", None, None), ("we/chats", "en", "v2")]
    with pytest.raises(UsageError, match="it has no split 'dev'"):
        open_corpus("hf://datasets/we/chats?split=dev")


def test_workers_give_the_same_tokens_notes_and_errors(monkeypatch):
    records = [CHATS[index % 3] | {f"note {index % 5}": 1} for index in range(60)]
    alone = open_corpus(write("a.jsonl", json_lines(records)))
    monkeypatch.setattr(tokens, "_CHARACTERS_AT_ONCE", 300)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2})
    shared = open_corpus("a.jsonl", "--data-cache", "other")
    assert (shared.fingerprint, shared.describe()) == (alone.fingerprint, alone.describe())
    with pytest.raises(UsageError, match=r"line 121: this has the token 999"):
        open_corpus(write("b.jsonl", json_lines([*records, {"input_ids": [1, 999]}])))
    results = [own for _, own in workers.on_all_cores(lambda _: os.getpid(), np.arange(12))]
    assert os.getpid() not in results[4:]
