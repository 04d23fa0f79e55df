"""Reading documents from text and JSON Lines files."""

import codecs
import gzip
import io
import json
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from shardwright._cli.errors import UsageError

JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}


def _encoding_of(start: bytes) -> str:
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    return "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def _lines_of(path: Path) -> Iterator[str]:
    try:
        with path.open("rb") as raw:
            stream = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            for line in io.TextIOWrapper(stream, encoding=_encoding_of(stream.peek(4))):
                if "\0" in line:
                    raise UnicodeError
                yield line
    except UnicodeError as error:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(
            f"cannot read {path}: {getattr(error, 'strerror', None) or error}."
        ) from error


def _is_json_object(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except ValueError:
        return False


def _json_documents(path: Path, lines: Iterable[str], field: str) -> Iterator[str]:
    for number, line in enumerate(lines, 1):
        # Files that were joined end to end keep their byte order marks.
        line = line.lstrip("\ufeff")
        if not line.strip():
            continue
        where = f"{path}, line {number}"
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            raise UsageError(
                f"{where}, column {error.colno}: {error.msg}. "
                "JSON Lines has one whole object on each line."
            ) from error
        if not isinstance(record, dict):
            raise UsageError(f'{where}: expected an object such as {{"{field}": "..."}}.')
        if field not in record:
            raise UsageError(
                f"{where}: there is no '{field}', only {list(record)}. "
                "Choose one with --text-field."
            )
        if not isinstance(record[field], str):
            raise UsageError(
                f"{where}: '{field}' is {json.dumps(record[field])[:40]}, not a string."
            )
        # JSON can spell half of a surrogate pair, which no tokenizer takes.
        yield record[field].encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _documents_in(path: Path, field: str) -> list[str]:
    lines = list(_lines_of(path))
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    first = next((line for line in lines if line.strip()), "")
    is_json = suffix in JSON_SUFFIXES or _is_json_object(first)
    found = _json_documents(path, lines, field) if is_json else ["".join(lines)]
    documents = [document for document in found if document.strip()]
    if not documents:
        raise UsageError(f"{path} holds no text.")
    return documents


def read_documents(paths: Sequence[Path] | None, field: str) -> list[str]:
    """A text file is one document. With no paths, gives Python's own help topics."""
    if not paths:
        from pydoc_data.topics import topics

        return list(topics.values())
    return [document for path in paths for document in _documents_in(path, field)]
