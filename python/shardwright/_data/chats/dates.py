"""Fixing the date that a template writes, so that a run has the same tokens on a later day."""

import datetime
import functools
import re

# transformers lets no caller replace this function, so its calls are replaced in the source.
_CLOCK = re.compile(r"""\bstrftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")


def today() -> str:
    return datetime.date.today().isoformat()


def writes_date(source: str) -> bool:
    return _CLOCK.search(source) is not None


@functools.lru_cache
def with_date(source: str, date: str) -> str:
    """Returns a template that takes this day, given as YYYY-MM-DD, for today."""
    day = datetime.date.fromisoformat(date)
    return _CLOCK.sub(lambda call: call[1] + day.strftime(call[2]) + call[1], source)
