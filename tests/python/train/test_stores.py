"""Data, --out and --resume in an S3-compatible store on loopback."""

import json
import os
import signal
import threading
from pathlib import Path

import pytest
import s3fs
import torch
from safetensors.torch import load, load_file

from commands import command_on_ranks, metrics_in, without_times
from corpora import decoded, open_corpus
from data_files import json_lines, megatron, parquet
from models import build
from object_store import s3_server
from ranks import fork_server
from shardwright._cli.main import _run
from shardwright._job.errors import UsageError
from shardwright._train import trainer

RUN = ["train", "--model", "start", "--tokenizer", "bytes", "--device", "cpu", "--seq-len", "16"]
RUN += ["--global-batch", "2", "--steps", "6", "--save-every", "2"]
OUT = "s3://bucket/run"


@pytest.fixture(scope="module")
def _server():
    with pytest.MonkeyPatch.context() as patch, s3_server(patch) as store:
        yield store


@pytest.fixture
def store(_server, here, monkeypatch):
    monkeypatch.setenv("SHARDWRIGHT_CACHE", str(Path.cwd() / "cache"))
    build("llama", vocab_size=257).save_pretrained("start")
    yield _server
    for name in _server.find("bucket"):
        _server.rm_file(name)


def whole_checkpoints(store):
    return sorted(name.split("/")[-2] for name in store.glob("bucket/run/*/*/manifest.json"))


def assert_same_run(store, folder):
    lines = map(json.loads, store.cat_file("bucket/run/metrics.jsonl").splitlines())
    assert list(map(without_times, lines)) == list(map(without_times, metrics_in(folder)))
    ours = load(store.cat_file("bucket/run/model/model.safetensors"))
    torch.testing.assert_close(ours, load_file(f"{folder}/model/model.safetensors"), rtol=0, atol=0)


def test_files_folders_and_patterns(store):
    store.pipe_file("bucket/data/a.jsonl", json_lines([{"text": "one"}]).encode())
    store.pipe_file("bucket/data/more/b.parquet", parquet([{"text": "two"}]))
    megatron("tokens", [[[1, 2, 3]]])
    for name in ("tokens.bin", "tokens.idx"):
        store.put_file(name, f"bucket/megatron/{name}")
    assert decoded(open_corpus("s3://bucket/data/")) == ["one<|end|>", "two<|end|>"]
    assert decoded(open_corpus("s3://bucket/data/**/*.parquet")) == ["two<|end|>"]
    assert list(open_corpus("s3://bucket/megatron/tokens")[0]["input_ids"]) == [1, 2, 3]
    for text in ("one", "new"):
        store.pipe_file("bucket/data/a.jsonl", json_lines([{"text": text}]).encode())
        assert decoded(open_corpus("s3://bucket/data/a.jsonl")) == [f"{text}<|end|>"]
    for address in ("s3://bucket/dat", "s3://other/data", "s3://bucket/*.csv", "nowhere://a"):
        with pytest.raises(UsageError, match="cannot use " + address.replace("*", r"\*")):
            open_corpus(address)


def test_a_run_in_a_store_is_that_in_a_folder(store, here, capsys):
    store.pipe_file("bucket/a.txt", b"Some text to learn from, and some more. " * 9)
    words = [*RUN, "--data", "s3://bucket/a.txt"]
    assert here(*words, "--out", "local") == here(*words, "--out", OUT, "--keep", 2) == 0
    output = capsys.readouterr().out
    assert "Files taken: s3://bucket/a.txt" in output
    assert f"model/ to {OUT}." in output
    assert_same_run(store, "local")
    assert whole_checkpoints(store) == ["step-4", "step-6"]
    assert len(store.find("bucket/run/checkpoints")) == 4
    assert here(*words, "--out", OUT) == 2
    assert f"{OUT} holds an earlier run" in capsys.readouterr().err
    assert here("checkpoint", "verify", OUT) == 0
    command_on_ranks("fsdp=2", "train", "--resume", f"{OUT}/checkpoints/step-4", "--out", "rest")
    for ours, theirs in zip(metrics_in("rest"), metrics_in("local")[4:], strict=True):
        assert ours["loss"] == pytest.approx(theirs["loss"], rel=1e-5)
    assert f"resume: {OUT}/checkpoints/step-4" in Path("rest/options.yaml").read_text()
    command_on_ranks("tp=2", "train", "--resume", OUT, "--steps", 8)
    assert whole_checkpoints(store) == ["step-6", "step-8"]
    assert not list(Path("cache/runs").rglob("*.safetensors"))


def _train_until_killed(folder, variables, words, fatal):
    os.chdir(folder)
    os.environ.update(variables)
    usual = s3fs.S3FileSystem._put_file

    async def put_file(system, source, target, **options):
        if fatal in target:
            signal.raise_signal(signal.SIGKILL)
        await usual(system, source, target, **options)

    s3fs.S3FileSystem._put_file = put_file
    _run(words)


def train_until_killed(fatal, *words):
    """The process dies as it is about to upload a file whose name has this in it."""
    arguments = Path.cwd(), dict(os.environ), [*RUN, "--out", OUT, *words], fatal
    (process := fork_server().Process(target=_train_until_killed, args=arguments)).start()
    process.join()
    assert process.exitcode == -signal.SIGKILL


@pytest.mark.sweep(1)
@pytest.mark.parametrize("fatal", ["step-4/manifest", "step-4/shard", "model/config"])
def test_a_kill_during_an_upload_leaves_the_last_whole_checkpoint(store, here, fatal):
    train_until_killed(fatal, "--keep", "1")
    assert whole_checkpoints(store) == ["step-6" if "model" in fatal else "step-2"]
    assert here("train", "--resume", OUT) == here(*RUN, "--out", "local") == 0
    assert_same_run(store, "local")
    assert len(store.find("bucket/run/checkpoints")) == 2


def test_overwriting_keeps_the_earlier_run_until_the_new_one_is_uploaded(store, here):
    assert here(*RUN, "--out", OUT) == 0
    store.pipe_file("bucket/run/notes.txt", b"mine")
    train_until_killed("step-2/manifest", "--overwrite", "--seed", "1")
    assert whole_checkpoints(store) == ["step-2", "step-4", "step-6"]
    assert here("checkpoint", "verify", f"{OUT}/checkpoints/step-2") == 0
    words = [*RUN, "--seed", 1, "--steps", 2]
    assert here(*words, "--out", OUT, "--overwrite") == here(*words, "--out", "local") == 0
    assert len(store.find("bucket/run/checkpoints")) == 2
    assert_same_run(store, "local")
    assert store.exists("bucket/run/notes.txt")


def test_training_goes_on_during_an_upload(store, here, monkeypatch):
    has_stepped, usual, update = (
        threading.Event(),
        s3fs.S3FileSystem._put_file,
        trainer.Trainer.update,
    )

    async def put_file(*arguments, **options):
        assert has_stepped.wait(60)
        await usual(*arguments, **options)

    def note_step(own, step, loss):
        if step == 4:
            has_stepped.set()
        return update(own, step, loss)

    monkeypatch.setattr(s3fs.S3FileSystem, "_put_file", put_file)
    monkeypatch.setattr(trainer.Trainer, "update", note_step)
    s3fs.S3FileSystem.clear_instance_cache()
    assert here(*RUN, "--out", OUT) == 0
    s3fs.S3FileSystem.clear_instance_cache()


def test_a_job_that_was_taken_over_stops_and_keeps_its_work(store, here, monkeypatch, capsys):
    update = trainer.Trainer.update

    def take_over(own, step, loss):
        if step == 6:
            store.pipe_file("bucket/run/.writer", b"another")
        return update(own, step, loss)

    monkeypatch.setattr(trainer.Trainer, "update", take_over)
    assert here(*RUN, "--out", OUT, "--save-every", 6) == 1
    error = capsys.readouterr().err
    assert "another job has taken it over" in error
    assert not whole_checkpoints(store)
    assert here("checkpoint", "verify", error.split()[-1].rstrip(".")) == 0


def test_a_password_is_refused_and_not_printed(here, capsys):
    assert here("train", "--out", "ftp://me:secret@127.0.0.1:9/run") == 2
    assert "secret" not in capsys.readouterr().err


def test_looking_at_a_run_while_it_resumes_changes_nothing(store, here, monkeypatch):
    assert here(*RUN, "--out", OUT, "--steps", 4) == 0
    build_trainer = trainer.Trainer.__init__

    def inspect_first(*arguments):
        words = os.getcwd(), dict(os.environ), ["checkpoint", "inspect", OUT], "nothing"
        (process := fork_server().Process(target=_train_until_killed, args=words)).start()
        process.join()
        assert process.exitcode == 0
        build_trainer(*arguments)

    monkeypatch.setattr(trainer.Trainer, "__init__", inspect_first)
    store.pipe_file("bucket/run/model/README.md", b"mine")
    assert here("train", "--resume", OUT, "--steps", 6) == 0
    assert len(store.find("bucket/run/checkpoints")) == 6
    assert store.cat_file("bucket/run/model/README.md") == b"mine"
    assert not store.find("bucket/run/model/.uploading")


def test_a_damaged_checkpoint_is_skipped(store, here, capsys):
    assert here(*RUN, "--out", out := "s3://bucket/checkpoints", "--steps", 4) == 0
    (shard,) = store.glob("bucket/checkpoints/checkpoints/step-4/shard-*")
    store.pipe_file(shard, store.cat_file(shard)[:-1] + b"!")
    assert here("train", "--resume", out) == here("checkpoint", "verify", out) == 0
    assert f"Going on from {out}/checkpoints/step-2" in capsys.readouterr().out


def test_a_model_that_is_there_counts_as_a_run(store, here):
    store.pipe_file("bucket/run/model/mine.gguf", b"mine")
    assert here(*RUN, "--out", OUT) == 2
