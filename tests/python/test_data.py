import gzip
import itertools

import pytest
import torch

from models import build
from shardwright._cli.documents import read_documents
from shardwright._cli.errors import RunError, UsageError
from shardwright._cli.packing import PackedBatches, count_live_tokens

LINES = '{"text": "caf\u00e9\u2028one"}\n\n{"id": 2, "text": "two"}\n{"text": " "}'


def read(folder, name, content):
    (folder / name).write_bytes(content)
    return read_documents([folder / name], "text")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES.encode()),
        ("a.JSONL", LINES.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.jsonl", LINES.encode("utf-16")),
        ("a.jsonl.gz", gzip.compress(LINES.encode())),
        ("a.txt", LINES.encode()),
    ],
)
def test_json_lines_as_people_save_them(tmp_path, name, content):
    assert read(tmp_path, name, content) == ["caf\u00e9\u2028one", "two"]


def test_a_text_file_is_one_document(tmp_path):
    assert read(tmp_path, "a.txt", b"{one\r\n\r\ntwo") == ["{one\n\ntwo"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"text": "a"}\n{"text": "b', "line 2, column 10"),
        (b'{"body": "a"}', r"line 1: there is no 'text', only \['body'\]"),
        (b'{"text": null}', "'text' is null, not a string"),
        (b'[{"text": "a"}]', "expected an object"),
        (b'{"text": "caf\xe9"}', "not UTF-8"),
        (gzip.compress(b'{"text": "a"}')[:-5], "cannot read"),
        (b"\n", "holds no text"),
    ],
)
def test_wrong_files(tmp_path, content, message):
    with pytest.raises(UsageError, match=message):
        read(tmp_path, "a.jsonl", content)


def batches(documents, **options):
    return PackedBatches(documents, lambda text: [*text.encode()], seed=0, **options)


def test_packing_loses_and_repeats_nothing():
    documents = ["ABCDE", "FG", "HIJKLMNOPQR", "STUVWX"]
    epoch = list(itertools.islice(batches(documents, rows=2, length=6), 2))
    ids = torch.cat([batch["input_ids"] for batch in epoch]).flatten()
    assert sorted(ids.tolist()) == sorted("".join(documents).encode())
    for batch in epoch:
        assert torch.equal(batch["labels"] == -100, batch["position_ids"] == 0)


@pytest.mark.parametrize("share_rows", [True, False])
def test_packed_documents_do_not_see_each_other(share_rows):
    documents, model = ["ABCDE", "FG", "HIJK"], build("llama")
    batch = next(batches(documents, rows=1 if share_rows else 3, length=11, share_rows=share_rows))
    alone = [torch.tensor([[*document.encode()]]) for document in documents]
    total = sum(model(input_ids=ids, labels=ids).loss * (ids.numel() - 1) for ids in alone)
    assert count_live_tokens(batch) == 8
    torch.testing.assert_close(model(**batch, use_cache=False).loss, total / 8)


def test_documents_with_nothing_to_predict():
    with pytest.raises(RunError, match="nothing to predict"):
        next(batches(["A", "B"], rows=1, length=4))
