"""The files that `train` reads, from their bytes to samples."""

import gzip
import json
import struct
from pathlib import Path

import numpy as np
import pytest

from data_files import json_lines, megatron, parquet, table, write
from shardwright._cli.arguments import parse_arguments
from shardwright._cli.typed_options import corpus_options
from shardwright._data import corpus as corpora
from shardwright._data.passes import Passes
from shardwright._job.errors import UsageError
from shardwright._train.model_source import find_model

TEXTS = ['caf\u00e9\u2028one, "two"; three\nfour', "five\tsix"]
END = "<|end|>"
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Yes?"},
    {"role": "assistant", "content": "Yes"},
    {"role": "user", "content": "No?"},
    {"role": "assistant", "content": "No"},
]


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def open_corpus(*words, seq_len=200, source=None):
    options = parse_arguments(["verify", "--data-cache", ".cache", "--data", *map(str, words)])
    source = source or find_model(None)
    return corpora.Corpus(
        options.data, corpus_options(options), source.tokenizer, source.config.vocab_size, seq_len
    )


def decoded(corpus, field="input_ids"):
    tokenizer = find_model(None).tokenizer
    return [
        tokenizer.decode(corpus[index][field][corpus[index][field] >= 0])
        for index in range(len(corpus))
    ]


WRITERS = {
    "a.jsonl": json_lines,
    "lines.txt": json_lines,
    "lines.json": json_lines,
    "array.JSON": lambda records: json.dumps(records, indent=1),
    "one-line.json": json.dumps,
    "array.jsonl": json.dumps,
    "objects.json": lambda records: "".join(json.dumps(record, indent=1) for record in records),
    "wrapped.JSON": lambda records: json.dumps({"version": 1, "data": records}, indent=1),
    "a.csv": table,
    "semicolons.csv": lambda records: "Exported today\n\n" + table(records, ";"),
    "a.tsv": lambda records: table(records, "\t"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_files_as_people_save_them(name):
    records = [{"id": 1, "Text ": text} for text in [TEXTS[0], " ", TEXTS[1]]]
    text = WRITERS[name](records)
    files = [
        write(name, text),
        write(f"windows/{name}", text.replace("\n", "\r\n").encode("utf-8-sig")),
        write(f"wide/{name}", text.encode("utf-16")),
        write(f"little/{name}", text.encode("utf-16-le")),
        write(f"big/{name}", text.encode("utf-16-be")),
        write(f"wider/{name}", text.encode("utf-32")),
        write(f"marked-big/{name}", f"\ufeff{text}".encode("utf-16-be")),
        write(f"wide/{name}.gz", gzip.compress(text.encode("utf-16"))),
        write(f"{name}.gz", gzip.compress(text.encode())),
    ]
    assert decoded(open_corpus(*files)) == [document + END for document in TEXTS] * len(files)


def test_parquet_and_named_fields():
    content = parquet([{"text": "no", "Body": text, "q": "Q"} for text in TEXTS])
    files = write("a.parquet", content), write("a.parquet.GZ", gzip.compress(content))
    assert (
        decoded(open_corpus(*files, "--text-field", "body")) == [text + END for text in TEXTS] * 2
    )
    pairs = open_corpus("a.parquet", "--prompt-field", "q", "--completion-field", "text")
    assert (decoded(pairs)[0], decoded(pairs, "labels")[0]) == (f"Qno{END}", f"no{END}")


def test_commas_and_spaces_that_belong_to_the_text():
    files = write("b.csv", "id,text\n1, one"), write("c.csv", 'id, text\n1, "one, two"')
    assert decoded(open_corpus(*files)) == [f" one{END}", f"one, two{END}"]
    assert decoded(open_corpus(write("a.csv", "text\none, two\n"))) == [f"one, two{END}"]
    assert decoded(open_corpus(write("d.csv", "sep=;\ntext\none\n"))) == [f"one{END}"]


def test_a_text_file_is_one_document_of_any_size():
    assert decoded(open_corpus(write("a.txt", "\n{one\r\n\r\ntwo\r\n"))) == [f"{{one\n\ntwo{END}"]
    text = "a line\n\n" * 20_000 + "x" * 150_000
    corpus = open_corpus(write("b.txt", text), "--max-record", 1000, seq_len=10**6)
    assert decoded(corpus) == [text + END]
    record = write("c.jsonl", json_lines([{"text": text}]))
    assert decoded(open_corpus(record, seq_len=10**6)) == [text + END]


def test_folders_and_patterns():
    for name in ("data/b.txt", "data/deep/a.txt", "data/.hidden.txt", "data/README.md"):
        write(name, name)
    write("data/empty.txt", "")
    expected = [f"data/b.txt{END}", f"data/deep/a.txt{END}"]
    assert decoded(open_corpus("data")) == decoded(open_corpus("data/**/[ab].txt")) == expected
    with pytest.raises(UsageError, match=r"no file matches data/\*.csv"):
        open_corpus("data/*.csv")
    write("data/more.jsonl.zst", "")
    with pytest.raises(UsageError, match=r"more\.jsonl\.zst: only gzip"):
        open_corpus("data")


def test_links_do_not_repeat_a_file():
    write("data/a.txt", "a")
    write("data/v1/b.txt", "b")
    for name, target in {"again": ".", "latest": "v1", "c.txt": "a.txt"}.items():
        Path("data", name).symlink_to(target)
    assert decoded(open_corpus("data")) == [f"a{END}", f"b{END}"]
    assert decoded(open_corpus("data/*/b.txt")) == [f"b{END}"]


def test_names_that_cannot_be_read():
    for name, message in [
        ("~no such user/a.txt", "No such file"),
        ("a" * 300, "too long"),
        (write("set.idx.gz", gzip.compress(b"MMIDIDX")), "must be unpacked"),
    ]:
        with pytest.raises(UsageError, match=message):
            open_corpus(name)


TEMPLATE = (
    "{% for one in messages %}<{{ one.role }}>MIDDLE{{ one.content }}<|end|>\n{% endfor %}"
    "{{ '<assistant>' if add_generation_prompt }}"
)
# As those of reasoning models do, it treats the last reply differently.
REWRITING = TEMPLATE.replace("MIDDLE", "{{ '~' if loop.last and one.role == 'assistant' }}")


@pytest.mark.parametrize(
    ("template", "learned"),
    [
        (None, f"Yes{END}No{END}"),
        (TEMPLATE.replace("MIDDLE", ""), f"Yes{END}No{END}"),
        (REWRITING, f"Yes{END}~No{END}"),
    ],
)
def test_only_replies_are_learned(template, learned):
    source = find_model(None)
    source.tokenizer.chat_template = template
    files = [
        write("a.jsonl", json_lines([{"messages": CHAT}, {"messages": CHAT[:2]}])),
        write("a.parquet", parquet([{"messages": CHAT}])),
        write("a.csv", table([{"Messages": json.dumps(CHAT)}])),
    ]
    corpus = open_corpus(*files, source=source)
    assert decoded(corpus, "labels") == [learned] * 3
    assert "Be brief." in decoded(corpus)[0]
    assert "left out with nothing to predict" in corpus.describe()


def test_a_prompt_of_messages_among_other_records():
    records = [{"text": None, "prompt": CHAT[:4], "completion": CHAT[4:]}, {"text": "ab"}]
    corpus = open_corpus(write("a.json", json.dumps(records)))
    assert decoded(corpus, "labels") == [f"No{END}", f"ab{END}"]
    assert f"Yes{END}" in decoded(corpus)[0]


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet"])
def test_a_table_of_several_kinds_of_record(name):
    writer = WRITERS.get(name, parquet)
    empty = dict.fromkeys(["text", "messages", "prompt", "completion"], "")
    records = [
        {"text": "ab"},
        {"prompt": "Q", "completion": "A"},
        {"messages": json.dumps(CHAT[:3])},
        {"prompt": json.dumps(CHAT[:4]), "completion": json.dumps(CHAT[4:])},
    ]
    corpus = open_corpus(write(name, writer([empty | record for record in records])))
    assert decoded(corpus, "labels") == [text + END for text in ("ab", "A", "Yes", "No")]
    named = open_corpus(write(name, writer([{"chat": json.dumps(CHAT)}])), "--text-field", "chat")
    assert decoded(named, "labels") == [f"Yes{END}No{END}"]


def test_long_documents_are_split_or_cut_and_counted():
    records = [{"text": "abcdefghi"}, {"text": "j"}, {"prompt": "PPPPP", "completion": "c"}]
    split = open_corpus(write("a.jsonl", json_lines(records)), seq_len=4)
    assert decoded(split) == ["abcd", "efgh", f"i{END}", f"j{END}", f"Pc{END}"]
    assert "3 documents of 19 tokens; 2 longer than 4 are split; 4 tokens" in split.describe()
    cut = open_corpus("a.jsonl", "--long-documents", "cut", seq_len=4)
    assert decoded(cut) == ["abcd", f"j{END}"]
    assert "2 longer than 4 are cut, which loses 9 tokens" in cut.describe()


@pytest.mark.parametrize("name", ["set", "set.bin", "set.idx", "set.*", "."])
def test_megatron_files(name):
    megatron("set", [[[1, 2], [3]], [], [[4, 5, 6, 7, 8, 9]]])
    corpus = open_corpus(name, seq_len=4)
    samples = [corpus[index]["labels"].tolist() for index in range(len(corpus))]
    assert samples == [[1, 2, 3], [4, 5, 6, 7], [8, 9]]


def test_damaged_megatron_files():
    megatron("set", [[[1, 70_000]]], "<i4", 4)
    with pytest.raises(UsageError, match=r"set\.bin has the token 70000"):
        open_corpus("set")
    index = Path("set.idx").read_bytes()
    for name, content, message in [
        ("set.bin", bytes(4), "set.bin is shorter"),
        ("set.idx", index[:-8] + struct.pack("<q", 9), "out of order"),
        ("set.idx", index[:-1], "cut short"),
        ("set.idx", b"PK", "not the index of a Megatron dataset"),
    ]:
        with pytest.raises(UsageError, match=message):
            open_corpus(write(name, content))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": "b', "a.jsonl, line 2, column 10"),
        ("a.jsonl", '{"body": "a"}', r"line 1: there is no 'text', only \['body'\]"),
        ("a.jsonl", '{"completion": "a"}', "line 1: there is no 'prompt'"),
        ("a.json", '[\n{"text": "a", "score": NaN}]', "line 2: .* has no NaN"),
        ("a.jsonl", '{"text": null}', "'text' is null, not a string"),
        ("a.jsonl", '{"TEXT": "a", "Text": "b"}', "cannot be told apart"),
        ("a.jsonl", '"a"', "expected an object"),
        ("a.jsonl", '{"messages": [{"from": "human"}]}', "line 1: expected messages such as"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "caf\xe9"}', "line 2: this is not UTF-8"),
        ("a.txt", "\u4e00\u4e8c\n".encode("utf-16-le"), "line 1: .* without a byte order mark"),
        ("a.txt", "\u4e2d\u6587\n".encode("utf-16-be"), "line 1: this is not UTF-8"),
        ("a.txt", b"a\0bcdef\n", "line 1: this has a NUL"),
        ("a.txt", "some text".encode("utf-16")[:-1], "line 1: this is not UTF-8"),
        # Without the time, which would give the test another name in each worker.
        ("a.jsonl", gzip.compress(b'{"text": "a"}', mtime=0)[:-5], "cannot read"),
        ("a.jsonl", "\n", "holds no text"),
        ("a.jsonl", '{"prompt": "a", "completion": ""}' + " " * 99, "line 1: a record has more"),
        ("a.jsonl", json_lines([{"messages": CHAT[:2]}]), "nothing to predict"),
        ("a.json", '[\n{"text": "a"},\n{"text": b}\n]', "a.json, line 3: "),
        ("a.json", '[\n{"text": "a"},\n', "a.json, line 2: "),
        ("a.json", '[\n{"text": "a"},\n{"text": 1}]', r"line 3 \(record 2\): 'text' is 1"),
        ("a.json", '[{"text": [\n' + '"a",\n' * 99, "a record has more than 120 characters"),
        ("a.json", '[\n{"text":' + "[" * 300, r"line 2 \(record 1\): more than 200 brackets"),
        ("a.json", '[{"text": "a"}]\n{\n"body": "b"}', r"line 2 \(record 2\): there is no"),
        ("a.json", '[{"text": "a"}, {"notes": [{"text": "b"}]}]', r"\(record 2\): there is no"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,c,d\n', "a.csv, line 4: there are 3 fields"),
        ("a.csv", 'id,text\n1,a\n2,"b\n3,c\n', "a.csv, line 3: unexpected end"),
        ("a.csv", 'id,text\n1,"a\n' + "2,b\n" * 99, "line 2: a record has more"),
        ("a.csv", "id;body\n1;a\n", r"line 1: there is no 'text', only \['id', 'body'\]"),
        ("a.csv", "kind,body\ntext,a\ntext,b\n", "line 1: there is no 'text'"),
        ("a.parquet", "id,text\n1,a", "cannot read a.parquet"),
        ("a.parquet", parquet([{"text": "a"}, {"text": None}]), "a.parquet, row 2: 'text' is null"),
        ("a.parquet", parquet([{"text": "a" * 121}]), "row 1: a record has more"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_broken_record_is_named(name, content, message):
    with pytest.raises(UsageError, match=message):
        open_corpus(write(name, content), "--max-record", 120)
    assert not list(Path(".cache").glob("*.part"))


def test_files_are_tokenised_once(monkeypatch):
    calls, tokenise = [], corpora.tokenise
    monkeypatch.setattr(corpora, "tokenise", lambda *given: calls.append(1) or tokenise(*given))
    first = open_corpus(write("a.txt", "one"))
    assert decoded(open_corpus("a.txt", seq_len=2)) == ["on", f"e{END}"]
    assert len(calls) == 1
    next(Path(".cache").glob("*/tokens.bin")).write_bytes(b"cut")
    assert decoded(open_corpus("a.txt")) == [f"one{END}"]
    assert open_corpus(write("moved.txt", "one")).fingerprint == first.fingerprint
    changed = open_corpus(write("a.txt", "other"))
    assert decoded(changed) == [f"other{END}"]
    assert changed.fingerprint != first.fingerprint
    with pytest.raises(UsageError, match="Choose another --data-cache"):
        open_corpus("a.txt", "--data-cache", "a.txt/cache")


def test_each_pass_has_every_sample_in_an_order_of_its_own():
    corpus = open_corpus(write("a.txt", "x" * 59), seq_len=2)
    orders = [Passes(corpus, seed).indices_at(np.arange(60)).reshape(2, 30) for seed in (0, 1)]
    orders = np.concatenate(orders).tolist()
    assert all(sorted(order) == list(range(30)) for order in orders)
    assert len(set(map(tuple, orders))) == 4
