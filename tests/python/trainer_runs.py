"""Runs a script alone and with its trainers hosted, and compares what the two have written."""

import contextlib
import json
import os
import runpy
import sys
from pathlib import Path
from unittest import mock

import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from models import build
from ranks import on_ranks
from shardwright._hf.unread_models import LOADER, load_unread
from shardwright._hosting.install import host_all_trainers
from shardwright._run.patches import wrap

SCRIPT = Path(__file__).with_name("trainer_script.py")
_TIMES = ("runtime", "per_second", "preparation_time", "step_time")
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "vocab_size": 101}
# TRL would otherwise report each trainer to the Hub.
_OFFLINE = {"CI": "1", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def letter_tokenizer():
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "mask_token": "<m>"}
    tokens = [*special.values(), *map(chr, range(32, 127)), "\n", "\t"]
    letters = Tokenizer(models.WordLevel({token: at for at, token in enumerate(tokens)}, "<m>"))
    letters.pre_tokenizer, letters.decoder = pre_tokenizers.Split("", "isolated"), decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=letters, **special)


def write_model(folder, name="llama", **changes):
    torch.manual_seed(0)
    if name == "t5":
        sizes = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 2, "num_heads": 4}
        config = transformers.T5Config(dropout_rate=0, decoder_start_token_id=0, **sizes, **_TOKENS)
        model = transformers.T5ForConditionalGeneration(config)
    elif name == "bert":
        sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
        still = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
        config = transformers.BertConfig(num_hidden_layers=2, **sizes, **still, **_TOKENS)
        model = transformers.BertForMaskedLM(config)
    else:
        model = build(name, **_TOKENS, **changes)
    model.save_pretrained(folder)
    letter_tokenizer().save_pretrained(folder)
    return folder


def run_script(script, *words):
    """Returns the script's variables."""
    argv = [str(script), *map(str, words)]
    with mock.patch.object(sys, "argv", argv), mock.patch.dict(os.environ, _OFFLINE):
        return runpy.run_path(argv[0], run_name="__main__")


@on_ranks(lambda ranks, **_: ranks)
def run_hosted(ranks, words, parallel, options):
    """Does in a pool what `shardwright run` does to trainers and to `from_pretrained`."""
    with contextlib.ExitStack() as undoing, contextlib.redirect_stdout(None):
        undoing.enter_context(host_all_trainers(parallel, **options))
        wrap(LOADER, load_unread, undoing)
        run_script(*words)


def words_for(kind, source, output, rows, arguments=(), **choices):
    sizes = {"per_device_train_batch_size": rows, "per_device_eval_batch_size": rows}
    return (
        SCRIPT,
        kind,
        source,
        output,
        json.dumps({"arguments": sizes | dict(arguments), **choices}),
    )


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def log_of(folder):
    history = json.loads((folder / "trainer_state.json").read_text())["log_history"]
    return [
        {name: value for name, value in entry.items() if not name.endswith(_TIMES)}
        for entry in history
    ]


def assert_same_logs(actual, expected, tolerance=1e-4):
    assert [sorted(entry) for entry in actual] == [sorted(entry) for entry in expected]
    assert any(name.startswith("gradient/") for entry in expected for name in entry)
    for ours, theirs in zip(actual, expected, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


def assert_same_weights(actual, expected, tolerance=1e-4):
    paths = list(expected.rglob("*.safetensors"))
    assert paths
    for path in paths:
        ours = load_file(actual / path.relative_to(expected))
        torch.testing.assert_close(ours, load_file(path), rtol=0, atol=tolerance)


def assert_same_runs(actual, expected, tolerance=1e-4):
    assert files_in(actual) == files_in(expected)
    assert_same_logs(log_of(actual), log_of(expected), tolerance)
    assert_same_weights(actual, expected, tolerance)


def compare_with_one_process(
    folder, kind, parallel, ranks=2, model="llama", options=(), tolerance=1e-4, **choices
):
    source = write_model(folder / "model", model)
    run_script(*words_for(kind, source, folder / "alone", 2 * ranks, **choices))
    words = words_for(kind, source, folder / "split", 2, **choices)
    run_hosted(ranks=ranks, words=words, parallel=parallel, options=dict(options))
    assert_same_runs(folder / "split", folder / "alone", tolerance)
