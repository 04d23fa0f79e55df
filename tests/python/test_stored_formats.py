"""The files under stored/ are as release 0.1.0 wrote them. They never change, and keep loading.

checkpoint/test_checkpoint.py loads the checkpoint. Nothing reads a file of groups.
train/test_stored_options.py resumes the run, which a later commit wrote in that release's formats.
"""

import json
from contextlib import nullcontext
from pathlib import Path

import pytest

import shardwright as sw
from data_files import json_lines, write
from shardwright._cli.arguments import parse_arguments
from shardwright._cli.typed_options import trainer_options
from shardwright._compat.toml import parse_toml
from shardwright._plan.clusters import find_cluster
from shardwright._train.inputs import check_inputs
from shardwright._train.trainer import Trainer

STORED = Path(__file__).with_name("stored")
SAMPLES = [[token] * (2 + token % 3) for token in range(1, 13)]
TEXTS = [letter * (3 + index % 4) for index, letter in enumerate("abcdefghij")]


def stored_json(name):
    return json.loads((STORED / name).read_bytes())


@pytest.mark.parametrize("name", ["plan-version-3.json", "plan-version-3-cp-ep.json"])
def test_a_plan(name):
    stored, again = stored_json(name), json.loads(sw.Plan.load(STORED / name).to_json())
    del stored["version"]
    assert {key: again[key] for key in stored} == stored


def test_a_cluster():
    path = STORED / "cluster-version-1.toml"
    stored, cluster = parse_toml(path.read_bytes()), find_cluster(path)
    assert (cluster.name, cluster.rank_count) == ("Our racks", 512)
    for section in ("device", "software"):
        assert stored[section].items() <= getattr(cluster, section).items()
    for figures, level in zip(stored["network"], cluster.network, strict=True):
        assert figures.items() <= level._asdict().items()


def test_an_option_file():
    def plain(value):
        if isinstance(value, list):
            return list(map(plain, value))
        return str(value) if isinstance(value, Path) else value

    path = STORED / "options-version-1.toml"
    stored, arguments = (
        parse_toml(path.read_bytes()),
        parse_arguments(["train", "--config", str(path)]),
    )
    del stored["version"]
    assert {key: plain(getattr(arguments, key.replace("-", "_"))) for key in stored} == stored


def loader_of(kind):
    if kind == "dataset":
        return sw.BalancedLoader(SAMPLES, batch_size=3, shuffle=True, seed=5)
    return sw.BalancedLoader(iter(SAMPLES), batch_size=3)


def tokens_in(batch):
    return sorted(set(batch["labels"].flatten().tolist()) - {-100})


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("kind", "rest"), [("dataset", [[1, 8, 11], [6, 9, 10]]), ("stream", [[7, 8, 9], [10, 11, 12]])]
)
def test_a_loaders_state(kind, rest):
    loader = loader_of(kind)
    loader.load_state_dict(stored_json(f"loader-state-version-1-{kind}.json"))
    assert list(map(tokens_in, loader)) == rest


def trainer_in(folder):
    path = write(folder / "texts.jsonl", json_lines({"text": text} for text in TEXTS))
    words = f"verify --data {path} --device cpu --seed 3 --seq-len 8 --global-batch 2".split()
    options = trainer_options(parse_arguments(words))
    return Trainer(options, check_inputs(options, None, lambda: nullcontext(int)), print)


def letters_in_next_step(trainer):
    tokens = tokens_in({"labels": trainer.next_batch()["labels"].full_tensor()})
    return trainer.inputs.source.tokenizer.decode(tokens, skip_special_tokens=True)


def test_a_position_in_the_data(tmp_path):
    trainer = trainer_in(tmp_path)
    trainer.data.load_state_dict(stored_json("data-position-version-2.json"))
    assert not trainer.data.has_other_source
    assert [letters_in_next_step(trainer) for _ in range(4)] == ["bdi", "ag", "cej", "dh"]
