"""The files that `train` reads, from their bytes to samples."""

import gzip
import json
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from tokenizers.processors import TemplateProcessing

from corpora import decoded, open_corpus, tokenizer_with
from data_files import json_lines, megatron, parquet, table, write
from shardwright._data import corpus as corpora
from shardwright._data import token_cache
from shardwright._data.passes import Passes
from shardwright._job.errors import UsageError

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
    write("data/more.jsonl.xz", "")
    with pytest.raises(UsageError, match=r"more\.jsonl\.xz: only gzip"):
        open_corpus("data")


@pytest.mark.parametrize("given", ["data", "data/*", "data/README.txt data/a.csv data/b.csv"])
def test_notes_about_the_data_are_skipped_and_listed(given):
    write("data/README.txt", "About this set")
    for name in "ab":
        write(f"data/{name}.csv", table([{"text": name}]))
    corpus = open_corpus(*given.split())
    assert decoded(corpus) == [f"a{END}", f"b{END}"]
    assert "Files taken: data/a.csv, data/b.csv\n" in corpus.describe()
    assert "Files skipped (about the data): data/README.txt\n" in corpus.describe()
    assert decoded(open_corpus("data/README.txt")) == [f"About this set{END}"]


def test_a_folder_gives_its_data_and_nothing_else():
    write("data/readme_examples.jsonl", json_lines([{"text": "a"}]))
    write("data/lines.txt", json_lines([{"text": "b"}]))
    others = ["LICENSE", "licence.txt", "Readme.TXT.gz", "card.md", "load.py", ".gitattributes"]
    others += ["dataset_info.json", "lines.txt.xz"]
    for name in others:
        write(f"data/{name}", "not data")
    write("data/_SUCCESS", "")
    corpus = open_corpus("data")
    assert decoded(corpus) == [f"b{END}", f"a{END}"]
    skipped = "".join(line for line in corpus.describe().splitlines() if "Files skipped" in line)
    assert all(f"data/{name}" in skipped for name in [*others, "_SUCCESS"])


@pytest.mark.parametrize(
    "name", ["b.dat", "part-0001", "b.xlsx", "b.bin", "b.csv.zip", "notes.txt"]
)
def test_a_file_that_may_or_may_not_be_data_is_an_error(name):
    write("data/a.csv", table([{"text": "a"}]))
    write(f"data/{name}", "text\nb\n")
    with pytest.raises(UsageError, match=f"data/{name}.* a pattern for each kind"):
        open_corpus("data")
    assert decoded(open_corpus("data/*.csv")) == [f"a{END}"]


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet"])
def test_an_instruction_keeps_its_input(name):
    records = [
        {"instruction": "Add.", "input": "1 2", "output": "3", "source": "school"},
        {"instruction": "Greet.", "input": "", "output": "Hi", "source": "home"},
    ]
    write(name, WRITERS.get(name, parquet)(records))
    for field in ("instruction", "input"):
        corpus = open_corpus(name, "--prompt-field", field, "--completion-field", "output")
        assert decoded(corpus) == [f"Add.\n\n1 23{END}", f"Greet.Hi{END}"]
        assert decoded(corpus, "labels") == [f"3{END}", f"Hi{END}"]
        notes = [line.strip() for line in corpus.describe().splitlines() if "Note" in line]
        assert notes == ["Note: the field 'source' is not used (2 times)."]


def test_fields_beside_wrapped_records_are_named():
    path = write("a.json", json.dumps({"system": "Be brief.", "data": [{"text": "ab"}]}))
    assert "'system, beside the records' is not used" in open_corpus(path).describe()


@pytest.mark.parametrize("form", ["<s> $A", "<s> $A <|end|>", "<s> <t> $A"])
def test_the_tokens_around_a_text_are_there_once(form):
    tokenizer = tokenizer_with(None, ["<s>", "<t>"])
    special = [(token, tokenizer.convert_tokens_to_ids(token)) for token in ("<s>", "<t>", END)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(form, special_tokens=special)
    first = form.partition("$A")[0].replace(" ", "")
    records = [{"text": text} for text in ("ab", f"{first}ab", f"{first}ab{END}")]
    records.append({"prompt": f"{first}a", "completion": f"b{END}"})
    files = write("a.jsonl", json_lines(records)), write("a.txt", f"{first}ab")
    corpus = open_corpus(*files, tokenizer=tokenizer)
    assert decoded(corpus, tokenizer=tokenizer) == [f"{first}ab{END}"] * 5
    assert decoded(corpus, "labels", tokenizer)[3] == f"b{END}"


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
    files = [
        write("a.jsonl", json_lines([{"messages": CHAT}, {"messages": CHAT[:2]}])),
        write("a.parquet", parquet([{"messages": CHAT}])),
        write("a.csv", table([{"Messages": json.dumps(CHAT)}])),
    ]
    corpus = open_corpus(*files, tokenizer=tokenizer_with(template))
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
    records.append({"prompt": "Q", "completion": "d"})
    split = open_corpus(write("a.jsonl", json_lines(records)), seq_len=4)
    assert decoded(split) == ["abcd", "efgh", f"i{END}", f"j{END}", f"Qd{END}"]
    assert "4 documents of 22 tokens; 2 longer than 4 are split, which loses 3" in split.describe()
    assert "4 tokens are left out" in split.describe()
    cut = open_corpus("a.jsonl", "--long-documents", "cut", seq_len=4)
    assert decoded(cut) == ["abcd", f"j{END}", f"Qd{END}"]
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
        ("a.jsonl", '{"text": 1}', "'text' is 1, not a string"),
        ("a.jsonl", '{"TEXT": "a", "Text": "b"}', "cannot be told apart"),
        ("a.jsonl", '"a"', "expected an object"),
        ("a.jsonl", '{"messages": [{"by": "human"}]}', "line 1: expected messages such as"),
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
        ("a.parquet", parquet([{"text": None}, {"text": 1}]), "a.parquet, row 2: 'text' is 1"),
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


@pytest.mark.parametrize(
    ("template", "fingerprint"),
    [(None, "6:d7cc2497:a799e83f"), (TEMPLATE.replace("MIDDLE", ""), "6:e86b17fc:a0394358")],
)
def test_data_that_was_read_rightly_keeps_its_position_in_old_checkpoints(template, fingerprint):
    records = [{"messages": CHAT}, {"prompt": "Q", "completion": "A"}, {"text": "x" * 500}]
    records.append({"prompt": CHAT[:4], "completion": CHAT[4:]})
    corpus = open_corpus(write("a.jsonl", json_lines(records)), tokenizer=tokenizer_with(template))
    assert corpus.fingerprint == fingerprint


def test_an_entry_of_an_earlier_version_is_not_used(monkeypatch):
    def made_by(version):
        return token_cache.cached(Path(".cache"), "tokens", [], lambda _: {"by": version})[1]

    with monkeypatch.context() as patch:
        patch.setattr(token_cache, "VERSION", 2)
        assert made_by(2) == made_by("again") == {"by": 2}
    assert made_by("now") == {"by": "now"}


def zeroed(data):
    third = len(data) // 3
    return data[:third] + bytes(third) + data[2 * third :]


DAMAGES = {
    "zeroed": lambda data: bytes(len(data)),
    "zeroed in the middle": zeroed,
    "truncated": lambda data: data[: len(data) // 2],
    "one bit": lambda data: data[:-2] + bytes([data[-2] ^ 1]) + data[-1:],
    "another count": lambda data: data.replace(b'"samples": ', b'"samples": 1'),
}


@pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
def test_a_damaged_cache_is_made_again(damage):
    path = write("a.jsonl", json_lines([{"text": "abc" * 20}, {"messages": CHAT + CHAT[1:]}] * 3))
    first = open_corpus(path, seq_len=60)
    expected = decoded(first)
    files = {file: data for file in Path(".cache").glob("*/*") if (data := file.read_bytes())}
    assert len(files) == 6
    for file, data in files.items():
        file.write_bytes(damage(data))
        again = open_corpus(path, seq_len=60)
        assert (decoded(again), again.fingerprint) == (expected, first.fingerprint)
        assert file.read_bytes() == data


@pytest.mark.parametrize("locks_hold", [True, False])
def test_two_jobs_fill_one_cache(monkeypatch, locks_hold):
    if not locks_hold:
        # As on two hosts whose shared folder has only local locks.
        monkeypatch.setattr(token_cache.filelock, "FileLock", lambda path: nullcontext())
        monkeypatch.setattr(token_cache.socket, "gethostname", threading.get_ident)
    both_asked, both_write = threading.Barrier(2), threading.Barrier(1 if locks_hold else 2)
    writers = []

    def job(name):
        def make(folder):
            writers.append(name)
            with (folder / "tokens.bin").open("w") as file:
                file.write(name * 10)
                file.flush()
                both_write.wait(60)
                file.write(name * 10)
            return {"writer": name}

        both_asked.wait(60)
        return token_cache.cached(Path(".cache"), "tokens", [], make)

    with ThreadPoolExecutor(2) as pool:
        (folder, facts), other = pool.map(job, "ab")
    assert (folder, facts) == other
    assert (folder / "tokens.bin").read_text() == facts["writer"] * 20
    assert len(writers) == (1 if locks_hold else 2)
    assert not list(Path(".cache").glob("*.part"))


def test_each_pass_has_every_sample_in_an_order_of_its_own():
    corpus = open_corpus(write("a.txt", "x" * 59), seq_len=2)
    orders = [Passes(corpus, seed).indices_at(np.arange(60)).reshape(2, 30) for seed in (0, 1)]
    orders = np.concatenate(orders).tolist()
    assert all(sorted(order) == list(range(30)) for order in orders)
    assert len(set(map(tuple, orders))) == 4
