"""train's options from a file, its logs for TensorBoard, and what the package needs to start."""

import subprocess
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from commands import metrics_in
from shardwright import _C
from shardwright._cli import planner_arguments
from shardwright._cli.arguments import parse_arguments

WORDS = "--steps 10 --lr 1e-3 --data a.txt b.txt --no-sequence-parallel --overwrite --out run"
FILES = {
    "run.toml": 'version = 1\nsteps = 10\nlr = 1e-3\ndata = ["a.txt", "b.txt"]\n'
    'sequence-parallel = false\noverwrite = true\ntensorboard = false\nout = "run"\n',
    "run.YML": "steps: 010\r\nlr: 1e-3\r\ndata:\r\n  - a.txt\r\n  - b.txt\r\n"
    "sequence_parallel: no\r\noverwrite: True\r\nmodel:\r\nout: run  # here\r\n",
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_what_the_words_give_and_the_words_win(here, name, encoding):
    Path(name).write_text(FILES[name], encoding, newline="")
    expected = vars(parse_arguments(["train", *WORDS.split()])) | {"config": Path(name)}
    assert vars(parse_arguments(["train", "--config", name])) == expected
    words = ["train", "--steps=3", f"--config={name}", "--data", "c.txt", "--sequence-parallel"]
    changes = {"steps": 3, "data": [Path("c.txt")], "sequence_parallel": True}
    assert vars(parse_arguments(words)) == expected | changes


@pytest.mark.parametrize(
    ("name", "text", "complaint"),
    [
        ("a.toml", "setps = 3", "there is no option setps; try steps"),
        ("a.toml", "steps = 1.5", "steps: expected a whole number of at least 1, not '1.5'"),
        ("a.toml", "steps = ", "cannot use a.toml: Invalid value"),
        ("a.toml", "[parallel]\ntp = 2", "parallel takes one number or text"),
        ("a.toml", "version = 2", "it has version 2, and this Shardwright reads 1"),
        ("a.yaml", "seq-len: 8\nseq_len: 9", "it gives seq_len twice"),
        ("a.yaml", "overwrite: perhaps", "overwrite is true or false"),
        ("a.yaml", "dtype: fp16", "dtype is one of ['fp32', 'bf16']"),
        ("a.yaml", "- steps", "it must map options to their values"),
        ("a.yaml", "steps: [", "line 1"),
        ("a.json", "{}", "must end in .toml, .yaml or .yml"),
        ("missing.toml", None, "cannot read missing.toml: No such file"),
    ],
)
def test_a_bad_file_is_named(here, capsys, name, text, complaint):
    if text:
        Path(name).write_text(text)
    assert here("train", "--config", name, "--out", "run") == 2
    assert complaint in capsys.readouterr().err


def test_tensorboard_has_each_step_once_after_resuming(here):
    words = ["train", "--seq-len", 16, "--device", "cpu", "--save-every", 2, "--out", "run"]
    assert here(*words, "--steps", 2, "--tensorboard") == 0
    assert here(*words, "--steps", 4, "--tensorboard", "--resume", "run") == 0
    events = EventAccumulator("run/tensorboard").Reload()
    for name in ("loss", "grad_norm", "lr", "mfu"):
        logged = {event.step: event.value for event in events.Scalars(name)}
        assert len(events.Scalars(name)) == 4
        assert logged == pytest.approx({line["step"]: line[name] for line in metrics_in("run")})


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)


def test_help_loads_no_torch():
    result = run_python(
        "import sys, atexit; from shardwright._cli.main import main\n"
        "atexit.register(lambda: print('torch' in sys.modules))\n"
        "sys.argv[1:] = ['train', '--help']; main()"
    )
    assert "--parallel" in result.stdout
    assert result.stdout.endswith("False\n")
    assert list(planner_arguments.SCHEDULES) == _C.schedule_names()


def test_the_library_needs_no_transformers_but_the_commands_say_so():
    result = run_python(
        "import sys; sys.modules['transformers'] = None\n"
        "import shardwright as sw, torch\n"
        "batch = {'input': torch.ones(2, 3)}\n"
        "model = sw.parallelize(torch.nn.Linear(3, 1), batch)\n"
        "sw.forward_backward(model, batch, lambda output, _: output.mean())\n"
        "print(model.weight.grad.tolist())\n"
        "from shardwright._cli.main import main; sys.argv[1:] = ['verify']; sys.exit(main())"
    )
    assert result.stdout == "[[1.0, 1.0, 1.0]]\n"
    assert result.returncode == 2
    assert "pip install 'shardwright[train]'" in result.stderr
