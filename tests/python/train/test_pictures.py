"""Chats with pictures, against the processor's own batch in one process."""

import base64
import io
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

from commands import command_on_ranks, metrics_in, trainer_for
from corpora import tokenizer_with
from data_files import json_lines, parquet, write
from vision_models import build_vision_model

# Like LLaVA's own, it passes over a content that is a string.
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}:\n{% for part in message.content %}"
    "{{ image_mark if part.type == 'image' else part.text }}{% endfor %}"
    "{{ eos_token if message.role == 'assistant' }}\n{% endfor %}"
    "{{ 'assistant:\n' if add_generation_prompt }}"
)
RUN = ["--model", "base", "--device", "cpu", "--seq-len", 100, "--global-batch", 4, "--lr", 0.01]
# The pictures of each chat, and its reply.
CHATS = [([0], "Noise"), ([], "No picture"), ([1, 2], "Two of them"), ([2], "More noise")]


def png(number):
    pixels = np.random.default_rng(number).integers(256, size=(9 + number, 12, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write_base(family):
    mark = "<image>" if family == "llava" else "<boi>"
    tokenizer = tokenizer_with(template := TEMPLATE.replace("image_mark", repr(mark)))
    names = {"image_token": "<image>"} | (
        {} if family == "llava" else {"boi_token": "<boi>", "eoi_token": "<eoi>"}
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend_tokenizer,
        eos_token="<|end|>",
        pad_token="<|end|>",
        **names,
    )
    square = {"height": 8, "width": 8}
    if family == "llava":
        images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size=square)
        sizes = {"patch_size": 2, "num_additional_image_tokens": 1}
        sizes["vision_feature_select_strategy"] = "default"
        processor = transformers.LlavaProcessor(images, tokenizer, chat_template=template, **sizes)
    else:
        images = transformers.Gemma3ImageProcessorPil(size=square)
        processor = transformers.Gemma3Processor(images, tokenizer, template, image_seq_length=4)
    model = build_vision_model(family, text_config={"vocab_size": len(tokenizer)})
    model.config.image_token_id = tokenizer.image_token_id
    model.save_pretrained("base")
    processor.save_pretrained("base")
    for number in range(3):
        write(f"data/{number}.png", png(number))
    write(
        "data/chats.jsonl",
        json_lines(
            chat_with(lambda number: {"type": "image", "path": f"{number}.png"}, *own)
            for own in CHATS
        ),
    )
    return model, processor


def chat_with(part_for, numbers, reply):
    question = [*map(part_for, numbers), {"type": "text", "text": "What?"}]
    answer = [{"type": "text", "text": reply}]
    return {
        "messages": [
            {"role": "user", "content": question},
            {"role": "assistant", "content": answer},
        ]
    }


def expected_loss(model, processor):
    total = count = 0
    for numbers, reply in CHATS:
        chat = chat_with(lambda own: {"type": "image", "path": f"data/{own}.png"}, numbers, reply)
        inputs = processor.apply_chat_template(
            chat["messages"], tokenize=True, return_dict=True, return_tensors="pt"
        )
        # Each letter is a token, and so is the end of the reply.
        labels, learned = torch.full_like(inputs["input_ids"], -100), len(reply) + 1
        last = int((inputs["input_ids"][0] == processor.tokenizer.eos_token_id).nonzero()) + 1
        labels[0, last - learned : last] = inputs["input_ids"][0, last - learned : last]
        total, count = total + learned * model(**inputs, labels=labels).loss, count + learned
    return total / count


@pytest.mark.parametrize("family", ["llava", "gemma3"])
def test_a_step_is_that_of_the_processors_batch(here, family):
    model, processor = write_base(family)
    (loss := expected_loss(model, processor)).backward()
    norm = torch.nn.utils.get_total_norm(
        [own.grad for own in model.parameters() if own.grad is not None]
    )
    command_on_ranks("fsdp=2", "train", *RUN, "--data", "data", "--epochs", 2, "--out", "run")
    first = metrics_in("run")[0]
    assert (first["loss"], first["grad_norm"]) == pytest.approx(
        (loss.item(), norm.item()), rel=1e-4
    )
    trained = transformers.AutoModelForImageTextToText.from_pretrained("run/model")
    assert expected_loss(trained, transformers.AutoProcessor.from_pretrained("run/model")) < loss


@pytest.mark.sweep(1)
@pytest.mark.parametrize("parallel", ["pp=2", "tp=2"])
def test_adapters_on_both_towers(here, parallel):
    write_base("gemma3")
    words = [*RUN, "--data", "data", "--lora-rank", 2]
    command_on_ranks(parallel, "verify", *words)
    command_on_ranks(parallel, "train", *words, "--steps", 2, "--merge", "--out", "run")
    before, after = (load_file(f"{own}/model.safetensors") for own in ("base", "run/model"))
    assert before.keys() == after.keys()
    assert any("vision" in name and not before[name].equal(after[name]) for name in before)


def test_every_way_of_giving_pictures(here):
    write_base("llava")

    def inline(number):
        address = "data:image/png;base64," + base64.b64encode(png(number)).decode()
        return {"type": "image_url", "image_url": {"url": address}}

    def turns(numbers, reply, mark):
        return [
            {"from": "human", "value": mark * len(numbers) + "What?"},
            {"from": "gpt", "value": reply},
        ]

    files = {
        "inline.jsonl": json_lines(chat_with(inline, *own) for own in CHATS),
        "column.parquet": parquet(
            [
                chat_with(lambda _: {"type": "image"}, *own)
                | {"images": [{"bytes": png(number), "path": "gone.png"} for number in own[0]]}
                for own in CHATS
            ]
        ),
        **{
            f"{name}.jsonl": json_lines(
                {
                    "conversations": turns(*own, mark),
                    "image": [f"data/{number}.png" for number in own[0]],
                }
                for own in CHATS
            )
            for name, mark in (("marked", "<image>\n"), ("unmarked", ""))
        },
    }
    names = ["data/chats.jsonl", *(write(*entry) for entry in files.items())]
    inputs = trainer_for(".", *RUN, "--data", *names, "--data-weights", *[1] * len(names)).inputs
    expected, *others = ([corpus[index] for index in range(4)] for corpus in inputs.corpora)
    for samples in others:
        torch.testing.assert_close(samples, expected, rtol=0, atol=0)


def test_pictures_that_cannot_be_used(here, capsys):
    write_base("llava")
    words = ["train", *RUN, "--steps", 1, "--out", "run", "--data"]
    for part, message in (
        ({"path": "gone.png"}, "cannot use a picture"),
        ({"url": "http://127.0.0.1:9/a.png"}, "is not downloaded"),
        ({}, "mark 1 pictures, but 'images' has 0"),
    ):
        chat = chat_with(lambda _, part=part: {"type": "image"} | part, [0], "Yes")
        assert here(*words, write("wrong.jsonl", json_lines([chat]))) == 2
        assert message in capsys.readouterr().err
    assert here(*words, "data", "--seq-len", 30) == 2
    assert "no chat with pictures has a reply within" in capsys.readouterr().err
    Path("data/0.png").write_bytes(png(5))
    assert here(*words, "data") != 0
    assert "0.png has changed since it was tokenised" in capsys.readouterr().err
