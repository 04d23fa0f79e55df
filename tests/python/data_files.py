"""Writing the kinds of file that `train` reads."""

import csv
import io
import json
import struct
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet


def write(name, content):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def json_lines(records):
    return "".join(json.dumps(record) + "\n\n" for record in records)


def table(records, separator=","):
    rows = csv.DictWriter(
        text := io.StringIO(), records[0], delimiter=separator, lineterminator="\n"
    )
    rows.writeheader()
    rows.writerows(records)
    return text.getvalue() + "\n"


def parquet(records):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file := io.BytesIO())
    return file.getvalue()


def megatron(name, documents, dtype="<u2", code=8):
    """Each document is a list of sequences."""
    sequences = [np.array(tokens, dtype) for document in documents for tokens in document]
    write(f"{name}.bin", b"".join(sequence.tobytes() for sequence in sequences))
    tables = [
        np.array(list(map(len, sequences)), "<i4"),
        np.cumsum([0] + [sequence.nbytes for sequence in sequences[:-1]], dtype="<i8"),
        np.cumsum([0, *map(len, documents)], dtype="<i8"),
    ]
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(sequences), len(documents) + 1)
    write(f"{name}.idx", header + b"".join(array.tobytes() for array in tables))
