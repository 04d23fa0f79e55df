"""Chats become the tokens that the template gives, and exactly the replies are learned."""

import copy
import datetime
import io
import itertools
import json
import random
import re
import sys
from pathlib import Path

import pytest
import yaml
from transformers import AutoTokenizer

from chat_templates import (
    GLM,
    GPT_OSS,
    QWEN3,
    TAKE_PARTS,
    TEMPLATES,
    TOKENS,
    TOOLS,
    call_of,
    filled,
    marked,
    random_record,
)
from corpora import decoded, open_corpus, tokenizer_with
from data_files import json_lines, parquet, table, write
from shardwright._hf.causal_lm import read_tokenizer
from shardwright._job.errors import UsageError

TURNS = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    "{{ '<|assistant|>' if add_generation_prompt }}"
)


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def chat(*texts):
    roles = itertools.cycle(["user", "assistant"])
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def tool_chat(*calls, result="noon"):
    calling = {"role": "assistant", "content": "", "tool_calls": list(calls)}
    question, reply = chat("When?", "At noon.")
    return [question, calling, {"role": "tool", "content": result}, reply]


def learned_runs(sample, tokenizer):
    runs = itertools.groupby(sample["labels"].tolist(), lambda label: label >= 0)
    return [tokenizer.decode(list(run)) for is_learned, run in runs if is_learned]


class Opened:
    def __init__(self, template, records, *words, name="a.jsonl", seq_len=10**6):
        tokenizer = self.tokenizer = tokenizer_with(template and filled(template), TOKENS)
        writer = {"a.jsonl": json_lines, "a.parquet": parquet, "a.csv": table}[name]
        corpus = open_corpus(
            write(name, writer(records)), *words, seq_len=seq_len, tokenizer=tokenizer
        )
        self.samples = [corpus[index] for index in range(len(corpus))]
        self.texts = decoded(corpus, tokenizer=tokenizer)
        self.learned = [learned_runs(sample, tokenizer) for sample in self.samples]
        self.summary = corpus.describe()


def with_joined_parts(messages):
    def joined(content):
        return content if isinstance(content, str) else "".join(part["text"] for part in content)

    return [message | {"content": joined(message["content"])} for message in messages]


def expected_sample(template, tokenizer, messages, tools):
    """Has the template itself say what the model writes, by characters that no chat has."""
    source = filled(template, "\0", "\1", "\2")
    text = tokenizer.apply_chat_template(messages, tools, chat_template=source, tokenize=False)
    replies = [message for message in messages if message["role"] == "assistant"]
    is_learned = iter([reply.get("weight", 1) for reply in replies])
    ids, labels, learns, owes_ending = [], [], False, False
    for sign, piece in re.findall("([\0\1\2]?)([^\0\1\2]*)", text):
        owes_ending = owes_ending or (learns and sign == "\2")
        learns = next(is_learned) if sign == "\0" else False
        for token in tokenizer.encode(piece):
            ids.append(token)
            labels.append(token if learns or owes_ending else -100)
            owes_ending = False
    assert ids == tokenizer.apply_chat_template(messages, tools, return_dict=False)
    if owes_ending:
        token = "<|observation|>" if "tool_calls" in messages[-1] else "<|user|>"
        ids, labels = ids + tokenizer.encode(token), labels + tokenizer.encode(token)
    return ids, labels


@pytest.mark.parametrize("has_marks", [False, True])
@pytest.mark.parametrize("family", TEMPLATES)
def test_random_chats(family, has_marks):
    template, draw = TEMPLATES[family], random.Random(f"{family} {has_marks}")
    records = [random_record(draw) for _ in range(80)]
    opened = Opened(marked(template) if has_marks else template, records)
    assert "could not be checked" not in opened.summary
    for record, sample in zip(records, opened.samples, strict=True):
        messages = record["messages"]
        messages = messages if family in TAKE_PARTS else with_joined_parts(messages)
        ids, labels = expected_sample(template, opened.tokenizer, messages, record.get("tools"))
        assert sample["input_ids"].tolist() == ids, record
        assert sample["labels"].tolist() == labels, record


def test_a_real_tokenizer():
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    messages = chat("Yes", "Yes", "Say caf\u00e9.", " caf\u00e9 \U0001f600 ")
    path = write("a.jsonl", json_lines([{"messages": messages}]))
    sample = open_corpus(path, tokenizer=tokenizer)[0]
    assert sample["input_ids"].tolist() == tokenizer.apply_chat_template(messages)["input_ids"]
    replies = [message["content"] + "<|im_end|>" for message in messages[1::2]]
    assert learned_runs(sample, tokenizer) == replies


def test_what_is_learned_under_templates_that_rewrite_or_never_close():
    messages = tool_chat(call_of(pier=3)) + chat("Sure?", "Yes.")
    call = '<tool_call>ferry {"pier": 3}</tool_call>'
    assert Opened(QWEN3, [{"messages": messages}]).learned == [
        [f"{text}<|im_end|>" for text in (call, "At noon.", "<think>\n\n</think>\n\nYes.")]
    ]
    replies = [
        "<tool_call>ferrypier=3;</tool_call><|observation|>",
        "At noon.<|user|>",
        "Yes.<|user|>",
    ]
    assert Opened(GLM, [{"messages": messages}]).learned == [
        [f"\n<think></think>\n{text}" for text in replies]
    ]


_TURN = "'<|' + m.role + '|>' + m.content + '<|end|>'"
_ASK = "{{ '<|assistant|>' if add_generation_prompt }}"
STYLES = {
    "indices": "{% for i in range(messages | length) %}{% set m = messages[i] %}{{ TURN }}"
    "{% endfor %}ASK",
    "macro": "{% macro all() %}{% for m in messages %}{{ TURN }}{% endfor %}{% endmacro %}"
    "{{ all() }}ASK",
    "one string": "{% set s = namespace(text='') %}{% for m in messages %}"
    "{% set s.text = s.text + TURN %}{% endfor %}{{ s.text }}ASK",
    "filter and comments": "{# {% for #}{%- for m in messages if m.role != 'tool' -%}\n {{ TURN }}"
    "\n{%- else -%}none{%- endfor -%}\n{% raw %}{% endraw %}ASK",
    "header in the question": "{% for m in messages %}{{ m.content }}"
    "{{ '<|assistant|>' if m.role == 'user' else '<|end|>' }}{% endfor %}",
    "no generation prompt": "{% for m in messages %}{{ TURN }}{% endfor %}",
    "closed by the next turn": "{% for m in messages %}{{ '<|end|>' if not loop.first }}"
    "<|{{ m.role }}|>{{ m.content }}{% endfor %}"
    "{{ '<|end|><|assistant|>' if add_generation_prompt }}",
    "a prompt that opens the reasoning": "{% for m in messages %}{{ TURN }}{% endfor %}"
    "{{ '<|assistant|><think>' if add_generation_prompt }}",
    "marks without the ending": "{% for m in messages %}<|{{ m.role }}|>"
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% endgeneration %}"
    "{% else %}{{ m.content }}{% endif %}<|end|>{% endfor %}ASK",
}


@pytest.mark.parametrize("style", STYLES.values(), ids=STYLES)
def test_ways_to_write_a_template(style):
    template = style.replace("TURN", _TURN).replace("ASK", _ASK)
    opened = Opened(template, [{"messages": chat("<t", "<t", "b", "b")}])
    assert opened.learned == [["<t<|end|>", "b<|end|>"]]


def test_the_templates_own_marks_decide():
    template = (
        "{% for m in messages %}<|{{ m.role }}|>{{ m.reasoning_content }}"
        "{% if m.role == 'assistant' and loop.index > 2 %}"
        "{% generation %}{{ m.content }}<|end|>.{% endgeneration %}"
        "{% else %}{{ m.content }}<|end|>{% endif %}{% endfor %}"
    )
    messages = chat("a", "b", "c", "d")
    messages[3]["reasoning_content"] = "hm"
    opened = Opened(template, [{"messages": messages}])
    assert opened.learned == [["d<|end|>."]]
    assert "own marks, 'content' of assistant messages is not learned (once)" in opened.summary


@pytest.mark.parametrize("family", TEMPLATES)
def test_the_forms_of_one_record(family):
    system = {"role": "system", "content": "Be brief."}
    calls = [call_of(pier=3), call_of("tide", place={"sea": "North"}, days=[1, 2])]
    plain = [{"messages": [system, *tool_chat(call)], "tools": TOOLS} for call in calls]
    plain.append({"messages": [system, *chat("a", "b")], "tools": None})
    expected = Opened(TEMPLATES[family], plain)
    assert all("Be brief." in text and "When it leaves" in text for text in expected.texts[:2])
    assert "Note" not in expected.summary

    apart = [
        record | {"system": "Be brief.", "messages": record["messages"][1:]} for record in plain
    ]
    as_openai = copy.deepcopy(plain)
    as_openai[2]["tools"] = []
    for message in itertools.chain(*(record["messages"] for record in as_openai)):
        message["content"] = message["content"] or None
        for call in message.setdefault("tool_calls", []):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    cells = [
        record | {name: json.dumps(record[name] or []) for name in ("messages", "tools")}
        for record in apart
    ]
    pairs = [
        {
            "prompt": record["messages"][:2],
            "completion": record["messages"][2:],
            "Tools": record["tools"],
        }
        for record in plain
    ]
    forms = [(apart, "a.jsonl"), (as_openai, "a.jsonl"), (pairs, "a.jsonl"), (cells, "a.csv")]
    for records, name in [*forms, (apart, "a.parquet"), (as_openai, "a.parquet")]:
        opened = Opened(TEMPLATES[family], records, name=name)
        assert (opened.texts, opened.learned) == (expected.texts, expected.learned)


def test_a_call_in_openais_earlier_form():
    messages = tool_chat(call_of(pier=3))
    expected = Opened(QWEN3, [{"messages": messages}]).learned
    function = {"name": "ferry", "arguments": '{"pier": 3}'}
    messages[1] = {"role": "Assistant ", "content": None, "function_call": function}
    assert Opened(QWEN3, [{"messages": messages}]).learned == expected


def test_a_null_that_was_written_stays():
    (text,) = Opened(QWEN3, [{"messages": tool_chat(call_of(pier=None))}]).texts
    assert '{"pier": null}' in text


@pytest.mark.parametrize("write_value", ["'' + VALUE", "VALUE", "VALUE | tojson"])
def test_objects_are_json_whatever_the_template_expects(write_value):
    arguments = write_value.replace("VALUE", "call.function.arguments")
    result = write_value.replace("VALUE", "m.content")
    template = TURNS.replace(
        "{{ m.content }}",
        f"{{{{ ({result}) if m.role == 'tool' else m.content }}}}"
        f"{{% for call in m.tool_calls %}}{{{{ call.function.name }}}}"
        f"{{{{ {arguments} }}}}{{% endfor %}}",
    )
    messages = tool_chat(call_of(pier=True), result=[{"title": "a", "text": "b"}])
    (text,) = Opened(template, [{"messages": messages}]).texts
    assert 'ferry{"pier": true}<|end|><|tool|>[{"title": "a", "text": "b"}]<|end|>' in text


def test_a_tokenizer_without_a_template_learns_calls():
    opened = Opened(None, [{"messages": tool_chat(call_of(pier=3)), "tools": TOOLS}])
    assert "When it leaves" in opened.texts[0]
    call = '{"name": "ferry", "arguments": {"pier": 3}}'
    assert opened.learned == [[f"{call}<|end|>", "At noon.<|end|>"]]


def test_variables_and_named_templates():
    record = {"messages": chat("a", "b"), "chat_template_kwargs": {"reasoning_effort": "high"}}
    assert "Effort: high" in Opened(GPT_OSS, [record]).texts[0]
    tokenizer = tokenizer_with({"default": TURNS, "tool_use": filled(QWEN3)}, TOKENS)
    path = write("b.jsonl", json_lines([record, record | {"tools": TOOLS}]))
    texts = decoded(open_corpus(path, tokenizer=tokenizer), tokenizer=tokenizer)
    assert [text.startswith("<|im_start|>") for text in texts] == [False, True]
    tokenizer.chat_template["tool_use"] = TURNS
    assert decoded(open_corpus(path, tokenizer=tokenizer), tokenizer=tokenizer) == texts[:1] * 2


def test_what_goes_unused_is_named():
    messages = [
        {"role": "narrator", "content": "Later"},
        *chat("a", "<think>hm</think>b", "c", "d"),
    ]
    messages[1] |= {"name": "Ann"}
    messages[2] |= {"reasoning_content": "so", "loss": False}
    record = {
        "messages": messages,
        "id": 7,
        "rejected": "e",
        "empty": "",
        "documents": [{"text": "f"}],
    }
    opening = {"messages": [{"role": "assistant", "content": "Hi"}, *chat("a", "b")]}
    notes = re.findall(r"Note: (.*) \(once\)", Opened(QWEN3, [record, opening]).summary)
    assert sorted(notes) == [
        "a reply that opens its chat has no prompt, and is not learned",
        "messages of the role 'narrator' are not learned",
        "the chat template leaves out 'documents'",
        "the chat template leaves out 'loss' of assistant messages",
        "the chat template leaves out 'name' of user messages",
        "the chat template leaves out 'reasoning_content' of assistant messages",
        "the chat template leaves out a part of 'content' of assistant messages",
        "the field 'id' is not used",
        "the field 'rejected' is not used",
    ]
    record = {"messages": chat("a", "b"), "tools": TOOLS, "system": "Be brief."}
    summary = Opened(TURNS.replace("in messages", "in messages[-2:]"), [record]).summary
    assert "leaves out 'tools'" in summary
    assert "leaves out 'content' of system messages" in summary


def replying(**fields):
    return {
        "messages": [
            {"role": "user", "content": "a"},
            {"role": "assistant", "content": "b"} | fields,
        ]
    }


@pytest.mark.parametrize(
    ("template", "record", "message"),
    [
        (TURNS, {"messages": tool_chat(call_of())}, "leaves out 'tool_calls' of message 2"),
        (
            QWEN3.replace("in entry.tool_calls", "in (entry.tool_calls or [])[:1]"),
            {"messages": tool_chat(call_of(), call_of())},
            "leaves out 'tool_calls' of message 2, or some",
        ),
        (
            TURNS.replace("m.content", "m.content * (m.role == 'user')"),
            replying(),
            "leaves out 'content'",
        ),
        (
            "{% for m in messages %}{% if m.role == 'assistant' %}"
            "{{ loop.previtem.content }}: {{ m.content }}<|end|>{% endif %}{% endfor %}"
            "{{ '>' if add_generation_prompt }}",
            replying(),
            "writes message 1 in the turn of another",
        ),
        ("{{ raise_exception('No!') }}", replying(), "line 1: the chat template fails: No!"),
        (TURNS, replying(role="gpt"), r"has \['gpt'\] but no 'assistant'"),
        (TURNS, replying(weight=0), "chats of a.jsonl: no message of 'assistant' yields a token"),
        (TURNS, replying(role="bot", tool_calls=[call_of()]), "a message of 'bot' has tool calls"),
        (TURNS, replying(weight=0.5), "'weight' 0.5"),
        (TURNS, replying(content=[{"type": "image_url"}]), "Only text can be learned"),
        (
            TURNS,
            replying(tool_calls=[{"name": "f", "arguments": '{"a'}]),
            "'arguments' is not valid",
        ),
        (TURNS, replying(tool_calls=[{"function": "f"}]), "expected tool calls such as"),
        (TURNS, replying() | {"tools": "ferry"}, "not a list of objects"),
        (TURNS, {"system": "a", "messages": [{"role": "system", "content": "b"}]}, "Keep one"),
        (TURNS, {"messages": chat("a" * 99, "b")}, "no token of 'assistant' would be learned"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_chat_that_cannot_be_learned_stops_the_run(template, record, message):
    with pytest.raises(UsageError, match=message):
        Opened(template, [record], write("other.txt", "Some text"), seq_len=50)


def test_parquet_values_that_json_lacks_are_refused():
    records = [{"messages": tool_chat(call_of(day=datetime.date(2020, 1, 1)))}]
    with pytest.raises(UsageError, match="row 1: a chat can hold only what JSON can"):
        Opened(QWEN3, records, name="a.parquet")


@pytest.mark.parametrize("family", TEMPLATES)
def test_no_reply_is_learned_without_its_prompt(family):
    draw, messages = random.Random(0), []
    for number in range(40):
        question = f"Q{number}." + "q" * draw.randint(0, 60)
        exchange = tool_chat(call_of(pier=number)) if number % 3 == 0 else chat("", "")
        exchange[0]["content"], exchange[-1]["content"] = question, f"A{number}."
        exchange[-1]["content"] += "a" * (2000 if number == 20 else draw.randint(0, 60))
        messages += exchange
    records = [
        {"messages": chat("a", "b")},
        {"system": "Be brief.", "tools": TOOLS, "messages": messages},
    ]
    opened = Opened(TEMPLATES[family], records, seq_len=600)
    answered = []
    for sample, text, runs in list(zip(opened.samples, opened.texts, opened.learned, strict=True))[
        1:
    ]:
        assert len(sample["input_ids"]) <= 600
        assert "Be brief." in text
        assert "When it leaves" in text
        answered += (numbers := re.findall(r"A(\d+)\.", "".join(runs)))
        assert re.findall(r"Q(\d+)\.", text) == numbers
    assert answered == list(map(str, range(40)))
    assert len(opened.samples) < 30
    assert "1 longer than 600 are split, which loses" in opened.summary
    cut = Opened(TEMPLATES[family], records, "--long-documents", "cut", seq_len=600)
    assert len(cut.texts) == 2
    assert "Q0." in cut.texts[1]


def test_a_long_completion_stays_with_its_prompt():
    opened = Opened(None, [{"prompt": "PP", "completion": "abcdefgh"}], seq_len=5)
    assert (opened.texts, opened.learned) == (["PPabc"], [["abc"]])
    assert "loses 6 tokens" in opened.summary


@pytest.mark.parametrize("seq_len", [300, 10**6])
@pytest.mark.parametrize("template", [QWEN3, marked(GLM)], ids=["qwen3", "marked glm"])
def test_the_work_is_linear_in_the_turns(monkeypatch, template, seq_len):
    tokenizer_class, counts = type(tokenizer_with(None)), []
    apply = tokenizer_class.apply_chat_template

    def counting(self, messages, **options):
        counts[-1] += len(messages)
        return apply(self, messages, **options)

    monkeypatch.setattr(tokenizer_class, "apply_chat_template", counting)
    for turns in (200, 2000):
        counts.append(0)
        opened = Opened(template, [{"messages": chat(*["Yes"] * turns)}], seq_len=seq_len)
        assert sum(map(len, opened.learned)) == turns // 2
    assert 2000 <= counts[1] <= 10 * counts[0]


def test_train_shows_the_data_and_exports_the_given_template(here, capsys):
    write("data/a.jsonl", json_lines([{"text": "abc"}, {"messages": chat("a\x1b", "b")}]))
    write("data/README.txt", "About")
    template = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<|end|>\n{% endfor %}"
    words = ["train", "--data", "data", "--device", "cpu", "--steps", 1, "--out", "run"]
    for name, text, message in [
        ("a.jinja", "{{ messages }}\n{% if %}", "a.jinja, line 2: "),
        ("a.jinja", "chatml", "a.jinja is no chat template"),
        ("a.json", "{}", "a.json is no chat template"),
    ]:
        assert here(*words, "--chat-template", write(name, text)) == 2
        assert message in capsys.readouterr().err
    assert here(*words, "--chat-template", write("a.jinja", template.encode("utf-8-sig"))) == 0
    assert (
        "Data: 2 documents of 15 tokens.\n"
        "  Files taken: data/a.jsonl\n"
        "  Files skipped (about the data): data/README.txt\n"
        "  Learned: 5 of the 15 tokens in 2 samples (33.3%).\n"
        "  A sample, with its learned tokens in [[ ]]: u:a\\x1b<|end|>\\na:[[b<|end|>]]\\n\n"
    ) in capsys.readouterr().out
    assert AutoTokenizer.from_pretrained("run/model").chat_template == template


def test_train_escapes_what_the_terminal_cannot_print(here, monkeypatch):
    path = write("caf\u00e9.jsonl", json_lines([{"messages": chat("\u00e9", "\u6e2f")}]))
    with io.TextIOWrapper(io.BytesIO(), "latin-1") as terminal, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", terminal)
        assert here("train", "--data", path, "--device", "cpu", "--steps", 1, "--out", "run") == 0
        printed = terminal.buffer.getvalue().decode("latin-1")
    assert "user:\\n\u00e9\\nassistant:\\n[[\\u6e2f<|end|>]]" in printed
    assert "chats are plain text (once)" in printed


def test_an_export_has_each_of_the_tokenizers_templates(here):
    templates = {"default": TURNS, "tool_use": "{{ tools | tojson }}" + TURNS}
    tokenizer_with(templates).save_pretrained("own")
    words = ["--tokenizer", "own", "--device", "cpu", "--steps", 1, "--save-every", 1]
    data = write("a.jsonl", json_lines([{"messages": chat("a", "b"), "tools": TOOLS}]))
    assert here("train", *words, "--data", data, "--out", "run") == 0
    assert here("checkpoint", "export", "run", "--out", "later") == 0
    for folder in ("run/model", "later"):
        assert AutoTokenizer.from_pretrained(folder).chat_template == templates


def test_a_template_that_only_the_processor_has_is_used():
    tokenizer_with(None).save_pretrained("own")
    write("own/chat_template.json", json.dumps({"chat_template": TURNS}))
    assert read_tokenizer("own").chat_template == TURNS


def test_a_run_keeps_the_date_that_its_template_writes(here, capsys):
    template = write("a.jinja", "{{ strftime_now('%d.%m.%Y') }}" + TURNS)
    data = write("a.jsonl", json_lines([{"messages": chat("a", "b")}]))
    words = ["train", "--chat-template", template, "--data", data, "--device", "cpu", "--steps", 1]
    assert here(*words, "--chat-date", "2001-02-03", "--save-every", 1, "--out", "run") == 0
    assert here("train", "--resume", "run", "--steps", 2, "--data-cache", "elsewhere") == 0
    assert capsys.readouterr().out.count("03.02.2001<|user|>") == 2
    assert here(*words, "--out", "new") == 0
    day = yaml.safe_load(Path("new/options.yaml").read_text())["chat-date"]
    assert f"{datetime.date.fromisoformat(day):%d.%m.%Y}<|user|>" in capsys.readouterr().out


def test_a_part_that_is_more_than_text_is_refused_or_named():
    for kind in ("thinking", "image_url"):
        with pytest.raises(UsageError, match="Only text can be learned"):
            Opened(QWEN3, [{"messages": chat("a", [{"type": kind, "text": "hm"}])}])
    messages = chat([{"type": "input_text", "text": "a", "image": "a.png"}], "b")
    assert "'image' of a content's part" in Opened(QWEN3, [{"messages": messages}]).summary


def test_a_run_stops_if_no_completion_is_left():
    with pytest.raises(UsageError, match="each prompt fills --seq-len 8"):
        Opened(None, [{"prompt": "a" * 8, "completion": "b"}, {"text": "abc"}], seq_len=8)
