"""`make models`: every architecture under each kind of parallelism, against one process.

Outcomes are kept in build/models, so `--only NAME` rewrites docs/models.md after checking one.
"""

import argparse
import dataclasses
import functools
import json
import sys
import warnings
from pathlib import Path

import torch.distributed as dist
import transformers

import diffusion_models
import shrinking
import vision_models
from architecture_check import Outcome, Reference
from architecture_page import render_page
from ranks import close_pools, on_ranks

ROOT = Path(__file__).parents[2]
LAYOUTS = {kind: f"{kind}=2" for kind in ("tp", "dp", "fsdp", "pp", "cp")} | {"ep": "dp=2,ep=2"}
# By group, its architectures and the function that builds one with its batch.
GROUPS = {
    "text": (shrinking.causal_language_models(), shrinking.causal_language_model),
    "vision": (vision_models.FAMILIES, vision_models.vision_case),
    "seq2seq": (shrinking.ENCODER_DECODERS, shrinking.encoder_decoder),
    "speech": (tuple(shrinking.SPEECH), shrinking.speech_model),
    "diffusion": (tuple(diffusion_models.FAMILIES), diffusion_models.diffusion_model),
}


@functools.lru_cache(1)
def reference_for(group, name):
    transformers.logging.set_verbosity_error()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return Reference(*GROUPS[group][1](name))


def kinds_for(reference):
    has_experts = any("experts" in name for name, _ in reference.model.named_parameters())
    return [kind for kind in LAYOUTS if kind != "ep" or has_experts]


@on_ranks(2)
def check_and_store(group, name, kind, path):
    """Stores nothing for a kind that does not apply."""
    try:
        reference = reference_for(group, name)
    except Exception as error:
        outcome = Outcome("not shrunk", f"{type(error).__name__}: {error}")
    else:
        outcome = reference.check(LAYOUTS[kind]) if kind in kinds_for(reference) else None
    if outcome and dist.get_rank() == 0:
        _store(outcome, path)


def _store(outcome, path):
    path.write_text(json.dumps(dataclasses.asdict(outcome)))


def _load(path):
    return Outcome(**json.loads(path.read_text()))


def _check(group, name, kind, path):
    path.unlink(missing_ok=True)
    try:
        check_and_store(group=group, name=name, kind=kind, path=path)
    except KeyboardInterrupt:
        raise
    except BaseException as failure:
        _store(Outcome("failed", str(failure)), path)
    if path.exists() and (outcome := _load(path)).verdict != "right":
        print(name, kind, outcome.verdict, outcome.reason.strip().splitlines()[-1], flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", metavar="NAME", help="architectures or groups")
    parser.add_argument("--kinds", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    options, outcomes = parser.parse_args(), {}
    (folder := ROOT / "build/models").mkdir(parents=True, exist_ok=True)
    for group, (names, _) in GROUPS.items():
        for name in names:
            paths = {kind: folder / f"{group}-{name}-{kind}.json" for kind in LAYOUTS}
            for kind in options.kinds if {group, name} & set(options.only or [name]) else ():
                _check(group, name, kind, paths[kind])
                if paths[kind].exists() and _load(paths[kind]).verdict == "not shrunk":
                    break
            own = {kind: _load(path) for kind, path in paths.items() if path.exists()}
            outcomes.setdefault(group, {})[name] = own
    close_pools()
    by_name = [own for group in outcomes.values() for own in group.items()]
    if all(own for _, own in by_name):
        (ROOT / "docs/models.md").write_text(render_page(outcomes))
    else:
        print("docs/models.md stays as it is, since some architectures have no outcome yet")
    faults = [
        f"{name} under {kind}"
        for name, own in by_name
        for kind, outcome in own.items()
        if outcome.verdict in ("wrong", "failed")
    ]
    sys.exit(f"Wrong or failed: {', '.join(faults)}" if faults else 0)


if __name__ == "__main__":
    # The ranks find a function by its module's name.
    import architectures

    architectures.main()
