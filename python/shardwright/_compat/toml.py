"""Reading TOML files. Python 3.10 lacks tomllib."""

import io
import json
import sys
from typing import Any

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def parse_toml(data: bytes) -> dict[str, Any]:
    """Parses a file in any Unicode encoding that JSON may have, and with any line endings."""
    return tomllib.loads(io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read())
