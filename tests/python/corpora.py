"""Opening data files as `train` does, with a tokenizer that has a token for each byte."""

from shardwright._cli.arguments import parse_arguments
from shardwright._cli.typed_options import corpus_options
from shardwright._data.corpus import Corpus
from shardwright._hf.causal_lm import byte_tokenizer


def tokenizer_with(template, tokens=()):
    tokenizer = byte_tokenizer(257)
    tokenizer.add_tokens(list(tokens), special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


def open_corpus(*words, seq_len=200, tokenizer=None, is_held_out=False):
    options = parse_arguments(["verify", "--data-cache", ".cache", "--data", *map(str, words)])
    tokenizer = tokenizer or tokenizer_with(None)
    return Corpus(
        options.data,
        corpus_options(options),
        tokenizer,
        len(tokenizer),
        seq_len,
        is_held_out=is_held_out,
    )


def decoded(corpus, field="input_ids", tokenizer=None):
    tokenizer = tokenizer or tokenizer_with(None)
    return [
        tokenizer.decode(corpus[index][field][corpus[index][field] >= 0])
        for index in range(len(corpus))
    ]
