"""Reads text files as people save them."""

import re
from pathlib import Path

from charset_normalizer import from_bytes

_WINDOWS_ENCODINGS = ["utf_16", "utf_32", "cp1252", "gb18030", "cp950"]


def decode(path: Path) -> str:
    content = path.read_bytes()
    try:
        text = content.decode()  # first, as the detector can take short or unusual UTF-8 for something else
    except UnicodeDecodeError:
        text = str(from_bytes(content, cp_isolation=_WINDOWS_ENCODINGS, preemptive_behaviour=False).best() or "")
        if not text:
            raise ValueError("is not text in a known encoding; save it as UTF-8") from None
    if "\0" in text:
        raise ValueError("holds NUL bytes, so it is not text, or is UTF-16 without a mark; save it as UTF-8")
    return re.sub("\r+\n|\r", "\n", text.replace("\ufeff", "").rstrip("\x1a"))
