"""The text of docs/models.md, from the outcomes of `make models`."""

import collections
import importlib.metadata

_TITLES = {
    "text": "Causal language models",
    "vision": "Vision-language models",
    "seq2seq": "Encoder-decoder models",
    "speech": "Speech models",
    "diffusion": "Diffusion models",
}
_KINDS = ("dp", "fsdp", "tp", "pp", "cp", "ep")
_INTRODUCTION = """# Models

Shardwright derives a model's split from its graph, so it has no list of supported models. This
page shows what that gives for the architectures of transformers {transformers} and diffusers
{diffusers}. `make models` writes it.

Each architecture is shrunk to about four blocks of 64 features, and trains for one step of four
short rows on two CPU ranks. It is *right* if the loss and every gradient are within 1e-4 of one
process's, relative to the gradient's largest value. Real models hold a smaller share of their
weights and activations, because less of them is norms and masks.

A cell with figures is right. It gives the largest share of the weights that a rank holds, the
largest share of one process's saved activations that it saves over the step, and the step's
collectives for each block. Those include the ones outside the blocks, so Llama has five under
`tp`. *Refused* means that all ranks raise an error with the reason. `ep` runs as `dp=2,ep=2`, on
models with experts.

## Summary

{summary}

Under `tp=2`, {well} of the {count} causal language models ({share:.0%}) split well: a rank holds
at most 0.65 of the weights, and a step takes at most six collectives for each block and eight
more. [The others](#what-splits-badly-under-tp) are right too.
"""


def _table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def _cell(outcome):
    if outcome is None or outcome.verdict != "right":
        return outcome.verdict if outcome else ""
    collectives = outcome.collectives / max(outcome.blocks, 1)
    return f"{outcome.weights:.2f}, {outcome.activations:.2f}, {collectives:.1f}"


def _text(reason):
    """Keeps a message within its cell, and keeps its signs from being read as markup."""
    line = " ".join(reason.split())
    return "".join(f"\\{sign}" if sign in "|*<>[]`" else sign for sign in line)


def _summary(checked):
    rows = []
    for kind in _KINDS:
        verdicts = collections.Counter(own[kind].verdict for _, own in checked if kind in own)
        faults = verdicts["wrong"] + verdicts["failed"]
        rows.append([f"`{kind}`", verdicts["right"], verdicts["refused"], faults])
    return _table(["Under", "Right", "Refused", "Wrong or failed"], rows)


def _refusals(checked):
    names = collections.defaultdict(list)
    for name, own in checked:
        for kind, outcome in own.items():
            if outcome.verdict == "refused":
                names[kind, outcome.reason].append(name)
    rows = [
        [", ".join(own), f"`{kind}`", _text(reason)]
        for (kind, reason), own in sorted(names.items())
    ]
    return _table(["Architectures", "Under", "The error"], rows)


def render_page(outcomes):
    """`outcomes` goes by group, architecture and kind of parallelism."""
    shrunk = {
        group: {name: own for name, own in models.items() if own["tp"].verdict != "not shrunk"}
        for group, models in outcomes.items()
    }
    checked = [entry for models in shrunk.values() for entry in models.items()]
    poor = {name: own["tp"] for name, own in shrunk["text"].items() if not own["tp"].splits_well}
    count, well = len(shrunk["text"]), len(shrunk["text"]) - len(poor)
    versions = {name: importlib.metadata.version(name) for name in ("transformers", "diffusers")}
    parts = [
        _INTRODUCTION.format(
            summary=_summary(checked), well=well, count=count, share=well / count, **versions
        ).rstrip()
    ]
    for group, models in shrunk.items():
        rows = [[name, *(_cell(own.get(kind)) for kind in _KINDS)] for name, own in models.items()]
        header = ["Architecture", *(f"`{kind}`" for kind in _KINDS)]
        parts += [f"## {_TITLES[group]}", _table(header, rows)]
        if left := [name for name in outcomes[group] if name not in models]:
            parts.append(
                "These do not run in one process once they are shrunk, or need another library or "
                f"other inputs, and are not checked: {', '.join(left)}."
            )
    rows = [[name, _cell(outcome), _text(outcome.reason)] for name, outcome in poor.items()]
    parts += [
        "## What splits badly under tp",
        "A norm over features that are split takes a small all-reduce in each pass, which is why "
        "models that normalise all their queries and all their keys, as OLMo 2 does, have eight "
        "collectives in a block. The last column is what `parallelize` says about the model.",
        _table(["Architecture", "`tp`", "The plan's note"], rows),
        "## Refusals",
        _refusals(checked),
    ]
    return "\n\n".join(parts) + "\n"
