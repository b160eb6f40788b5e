"""How a key's part stays text inside a URL or a header."""

import re
import string
from urllib.parse import quote

# Left out: the escape itself, and what quotes or separates the items of a header.
_SAFE_IN_HEADER = " " + "".join(sorted(set(string.punctuation) - set('%,;"\\')))
_is_plain = re.compile(r"[A-Za-z0-9_-]+").fullmatch


def escape_for_url(part: str) -> str:
    return part if _is_plain(part) else quote(part, safe="")


def escape_for_header(part: str) -> str:
    # A server trims the spaces around a value.
    is_padded = part.startswith(" ") or part.endswith(" ")
    return quote(part, safe=_SAFE_IN_HEADER.strip() if is_padded else _SAFE_IN_HEADER)
