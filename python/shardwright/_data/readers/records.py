"""The records of JSON Lines, JSON, CSV, TSV, Parquet and Arrow files, each with its place."""

import csv
import functools
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, TypeAlias

from shardwright._data.readers.text_files import chunks_of, lines_of, reading, too_large, unpacked
from shardwright._job.errors import UsageError

Records: TypeAlias = Iterator[tuple[str, Any]]
# Picks the field names that hold the document, or raises an error that names the place.
Choose: TypeAlias = Callable[[str, Sequence[str]], list[str]]

_JSON_CHUNK = 1 << 16
_DEEPEST_JSON = 200
_SEPARATORS = ",;\t|"
# No text has it, so a table of one column keeps its commas.
_NO_SEPARATOR = "\x1f"
_LINES_ABOVE_HEADER = 20
_ROWS_AT_ONCE = 64
# The value of a column that no document needs, and that may be large.
_UNREAD = "..."
_TEXTS = ("content", "value", "text", "prompt", "completion", "instruction", "input", "output")


def json_lines(path: Path, limit: int) -> Records:
    for number, line in lines_of(path, limit):
        # Files that were joined end to end keep their byte order marks.
        line = line.lstrip("\ufeff")
        if not line.strip():
            continue
        place = f"{path}, line {number}"
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            raise UsageError(
                f"{place}, column {error.colno}: {error.msg}. "
                "JSON Lines has one whole object on each line."
            ) from error
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{place}: {error}.") from error
        yield place, record


def _json_events(path: Path) -> Iterator[tuple[int, str, Any]]:
    """Yields the parser's events, each with its line. The added event "read" counts characters."""
    import ijson

    events = ijson.sendable_list()
    # ijson's readers of whole objects need memory in the square of their nesting.
    parser = ijson.basic_parse_coro(events, multiple_values=True)
    number = 0
    try:
        for number, chunk in chunks_of(path, _JSON_CHUNK):
            yield number, "read", len(chunk)
            parser.send(chunk.encode())
            yield from ((number, event, value) for event, value in events)
            events.clear()
        parser.close()
        yield from ((number, event, value) for event, value in events)
    except (ijson.JSONError, ValueError) as error:
        text = error.args[0].decode(errors="replace") if type(error.args[0]) is bytes else error
        raise UsageError(
            f"{path}, line {number}: {str(text).splitlines()[0].rstrip('.')}. JSON closes every "
            "bracket, and has no NaN, no comment and no comma after a last entry."
        ) from error


def json_values(path: Path, limit: int) -> Records:
    """Yields the file's top-level values, where an array stands for its entries."""
    import ijson

    record, place = ijson.ObjectBuilder(), ""
    depth = outer_depth = count = size = 0
    for number, event, value in _json_events(path):
        is_inside = depth > outer_depth
        if event == "read":
            # It is only a guard on memory, so it may lag by a chunk.
            if size > limit:
                raise too_large(place if is_inside else f"{path}, line {number}", limit)
            size += value
            continue
        depth += event.startswith("start") - event.startswith("end")
        if not is_inside:
            if event == "end_array" or (event == "start_array" and depth == 1):
                outer_depth = depth
                continue
            count += 1
            record, place = ijson.ObjectBuilder(), f"{path}, line {number} (record {count})"
        if depth > _DEEPEST_JSON:
            raise UsageError(f"{place}: more than {_DEEPEST_JSON} brackets are open.")
        record.event(event, float(value) if isinstance(value, Decimal) else value)
        if depth == outer_depth:
            size = 0
            yield place, record.value


def _has_cells(line: str) -> bool:
    """Rules out blank lines and Excel's "sep=;", since the header shows the separator anyway."""
    return bool(line.strip()) and not line.startswith("sep=")


def _find_header(path: Path, limit: int, choose: Choose) -> tuple[int, str, list[str]]:
    """Returns the header's line number, separator and names. A title may stand above it."""
    problem, widest = None, 0
    lines = (entry for entry in lines_of(path, limit) if _has_cells(entry[1]))
    for number, line in itertools.islice(lines, _LINES_ABOVE_HEADER):
        splits = [(mark, next(csv.reader([line], delimiter=mark))) for mark in _SEPARATORS]
        splits.sort(key=lambda split: -len(split[1]))
        for separator, names in splits:
            # Below a line of as many fields, it is a row that happens to hold a field's name.
            if problem and len(list(filter(None, names))) <= widest:
                continue
            try:
                choose(f"{path}, line {number}", names)
            except UsageError as error:
                problem = problem or error
                continue
            return number, separator if len(names) > 1 else _NO_SEPARATOR, names
        widest = max(widest, len(list(filter(None, splits[0][1]))))
    raise problem or UsageError(f"{path} holds no text.")


def table_rows(path: Path, limit: int, choose: Choose) -> Records:
    csv.field_size_limit(max(limit, csv.field_size_limit()))
    header_line, separator, names = _find_header(path, limit, choose)
    start, unfinished = header_line + 1, 0

    def lines() -> Iterator[str]:
        nonlocal unfinished
        for _, line in itertools.islice(lines_of(path, limit), header_line, None):
            if (unfinished := unfinished + len(line)) > limit + 1:
                raise too_large(f"{path}, line {start}", limit)
            yield line

    # A text may begin with a space, so only the header can show that each separator has one.
    is_spaced = len(names) > 1 and all(name.startswith(" ") for name in names[1:])
    rows = csv.reader(lines(), delimiter=separator, skipinitialspace=is_spaced, strict=True)
    advice = 'A field with a separator, a line break or a quote goes in quotes, and " becomes "".'
    try:
        for row in rows:
            place = f"{path}, line {start}"
            start, unfinished = header_line + rows.line_num + 1, 0
            # Files that were joined end to end repeat their header.
            if not "".join(row).strip() or [cell.lstrip("\ufeff") for cell in row] == names:
                continue
            if any(names[len(row) :]) or "".join(row[len(names) :]).strip():
                raise UsageError(
                    f"{place}: there are {len(row)} fields, but the header has {len(names)}. "
                    f"{advice}"
                )
            yield place, dict(zip(names, row, strict=False))
    except csv.Error as error:
        reason = str(error).replace(f"'{_NO_SEPARATOR}'", "the line's end")
        raise UsageError(f"{path}, line {start}: {reason}. {advice}") from error


def _is_said(key: str, fields: dict[str, Any]) -> bool:
    speaker = {"content": "role", "value": "from"}.get(key)
    return bool(speaker and fields.get(speaker))


def _as_written(value: Any, kind: Any, name: str = "") -> Any:
    """Undoes what a column of the Arrow type `kind` has done to a value.

    It gives each object the keys that any has, as nulls, and holds values of mixed types as JSON.
    """
    if value is None or not isinstance(value, str | list | dict):
        return value
    if getattr(kind, "extension_name", None) == "arrow.json":
        # `datasets` stores a text that is valid JSON, such as the reply "3", without quotes.
        is_text = not isinstance(decoded := json.loads(str(value)), str | list | None)
        return value if is_text and name in _TEXTS else decoded
    kind = getattr(kind, "storage_type", kind)
    if isinstance(value, dict):
        # A message without its content would not be known for one.
        kept = [key for key in value if value[key] is not None or _is_said(key, value)]
        return {key: _as_written(value[key], kind[key].type, key) for key in kept}
    if isinstance(value, list) and hasattr(kind, "item_type"):
        # A map comes as pairs, and has only its own keys.
        return {key: _as_written(item, kind.item_type) for key, item in dict(value).items()}
    if isinstance(value, str) or (value and type(value[0]) is int):
        return value
    return [_as_written(item, kind.value_type) for item in value]


def _batches_in(source: Any, kind: str, choose: Callable[[list[str]], list[str]]) -> Any:
    """Returns the names of a file's columns, and batches of those that are chosen."""
    import pyarrow.ipc
    import pyarrow.parquet

    if kind == "parquet":
        file = pyarrow.parquet.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)
        names = file.schema_arrow.names
        return names, file.iter_batches(_ROWS_AT_ONCE, columns=choose(names), use_threads=False)
    # `datasets` writes streams, and pandas and Polars write files.
    is_file = source.read(6) == b"ARROW1"
    source.seek(0)
    reader = (pyarrow.ipc.open_file if is_file else pyarrow.ipc.open_stream)(source)
    batches = map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader
    columns = choose(reader.schema.names)
    return reader.schema.names, (
        batch.select(columns).slice(first, _ROWS_AT_ONCE)
        for batch in batches
        for first in range(0, len(batch), _ROWS_AT_ONCE)
    )


def columnar_rows(path: Path, kind: str, choose: Choose) -> Records:
    """Yields the rows of a file in Parquet or in Arrow."""
    # It takes a while to import, and most runs do not need it.
    import pyarrow

    number = 0
    try:
        with reading(path), path.open("rb") as raw:
            # Its index is at the end, so a packed file has to be unpacked whole.
            stream = unpacked(raw)
            source = raw if stream is raw else pyarrow.BufferReader(stream.read())
            names, batches = _batches_in(source, kind, functools.partial(choose, str(path)))
            unread = dict.fromkeys(names, _UNREAD)
            for batch in batches:
                kinds = {column.name: column.type for column in batch.schema}
                for record in batch.to_pylist():
                    number += 1
                    values = {
                        name: _as_written(own, kinds[name], name) for name, own in record.items()
                    }
                    yield f"{path}, row {number}", unread | values
    except (pyarrow.ArrowException, UnicodeError, json.JSONDecodeError) as error:
        after = f" after row {number}" if number else ""
        raise UsageError(f"cannot read {path}{after}: {str(error).splitlines()[0]}") from error
