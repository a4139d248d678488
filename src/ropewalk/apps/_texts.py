"""Reads text files as people save them."""

import re
from pathlib import Path

from charset_normalizer import from_bytes

_WINDOWS_ENCODINGS = ["utf_16", "utf_32", "cp1252", "gb18030", "cp950"]


def decode(path: Path) -> str:
    content = path.read_bytes()
    try:
        text = content.decode()  # first, as the detector can take short or unusual UTF-8 for something else
    except UnicodeDecodeError as error:
        text = content.decode(errors="replace")
        if len(text) - len(text.encode("ascii", "ignore")) > 2 * text.count("\ufffd"):  # it would be read as garble
            line = content.count(b"\n", 0, error.start) + 1
            raise ValueError(f"is UTF-8, but for damaged or foreign bytes, first in line {line}; mend them") from None
        text = str(from_bytes(content, cp_isolation=_WINDOWS_ENCODINGS, preemptive_behaviour=False).best() or "")
        if not text:
            raise ValueError("is not text in a known encoding; save it as UTF-8") from None
    if "\0" in text:
        raise ValueError("holds NUL bytes, so it is not text, or is UTF-16 without a mark; save it as UTF-8")
    return re.sub("\r{1,2}\n|\r", "\n", text.replace("\ufeff", "").rstrip("\x1a"))
