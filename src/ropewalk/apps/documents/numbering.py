"""Numbers of chapters and sections, as English and Chinese write them."""

import re
import unicodedata

_ONES = "one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen"
_FIRSTS = "first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth thirteenth fourteenth"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_CARDINALS = dict(zip(f"{_ONES} eighteen nineteen {_TENS}".split(), [*range(1, 20), *range(20, 100, 10)], strict=True))
_ORDINALS = {word: value for value, word in enumerate(_FIRSTS.split(), 1)} | {
    re.sub("y$", "ie", word) + "th": value for word, value in _CARDINALS.items() if value > 14
}
_DIGITS = "零一二三四五六七八九"
_UNITS = {"千": 1000, "百": 100, "十": 10}
_ROMAN = {"C": 100, "XC": 90, "L": 50, "XL": 40, "X": 10, "IX": 9, "V": 5, "IV": 4, "I": 1}

# With the flag "a", or Turkish dotted and dotless i and the long s would match, and then be unknown words.
_TENS_FIRST = f"(?:(?:{_TENS.replace(' ', '|')})[- ])?"
CARDINAL = rf"(?ai:{_TENS_FIRST}(?:{'|'.join(_CARDINALS)}))\b"
ORDINAL = rf"(?ai:{_TENS_FIRST}(?:{'|'.join(_ORDINALS)})|\d{{1,4}}(?:st|nd|rd|th))\b"
ROMAN = r"(?=[CLXVI])C{0,3}(?:XC|XL|L?X{0,3})(?:IX|IV|V?I{0,3})(?<=[CLXVI])(?![A-Za-z])"
CHINESE = f"[{_DIGITS}〇○两兩十百千]{{1,7}}"
DOTTED = r"(?:[A-Z]\.?)?\d{1,4}(?:\.\d{1,3}){0,9}(?!\d)"
NUMBER = rf"(?:{DOTTED}|{CARDINAL}|{ROMAN}|[A-Z](?![A-Za-z])|{CHINESE})"

_WORDS = {
    "part": "part book volume 部分 部 篇 卷 编 編",
    "chapter": "chapter chap. ch. 章 回",
    "appendix": "appendix appendices appendixes annex annexes schedule exhibit attachment 附录 附錄 附件",
    "section": "section subsection sec. clause article § §§ 节 節 小节 小節 章节 章節 条 條 条款 條款",
    "page": "page p. pp. pg. 页 頁",
}
_KINDS = {word: kind for kind, words in _WORDS.items() for word in words.split()}


def words_for(*kinds: str, chinese: bool = False) -> str:
    """A pattern for the words that name these kinds of part."""
    words = [word for word, kind in _KINDS.items() if kind in kinds and (word > "\u3000") == chinese]
    return f"(?ai:{'|'.join(map(re.escape, sorted(words, key=len, reverse=True)))})"


def kind_of(word: str) -> str:
    return _KINDS[word.lower()]


def read_number(text: str) -> str:
    """One spelling for each number.

    >>> [read_number(text) for text in ("XIV", "twenty-first", "一百零五", "一二零", "4.02", "b")]
    ['14', '21', '105', '120', '4.2', 'B']
    """
    text = unicodedata.normalize("NFKC", text).upper()
    if re.fullmatch(f"{CARDINAL}|{ORDINAL}", text) and not text[0].isdigit():
        return str(sum((_CARDINALS | _ORDINALS)[word] for word in re.split("[- ]", text.lower())))
    if re.fullmatch(ROMAN, text) and text not in ("C", "L"):  # appendix C is commoner than chapter C
        return str(sum(_ROMAN[mark] for mark in re.findall("XC|XL|IX|IV|.", text)))
    if re.fullmatch(CHINESE, text):
        text = text.translate(str.maketrans(_DIGITS + "〇○两兩", "01234567890022"))
        if text.isdigit():
            return str(int(text))
        return str(sum(int(n or 1) * _UNITS.get(unit, 1) for n, unit in re.findall(r"(?=.)(\d?)(\D?)", text)))
    return re.sub(r"(\d+)(?:ST|ND|RD|TH)?", lambda match: str(int(match[1])), text)


def write_number(value: int, style: str) -> str:
    """As Word shows it in a list whose `numFmt` is `style`."""
    if style.endswith("Roman"):
        text = ""
        for mark, worth in _ROMAN.items():
            count, value = divmod(value, worth)
            text += mark * count
    elif style.endswith("Letter"):
        text = chr(ord("A") + (value - 1) % 26) * ((value + 25) // 26)
    elif "Counting" in style and 0 < value < 100:
        tens, ones = divmod(value, 10)
        text = (_DIGITS[tens] * (tens > 1) + "十" * (tens > 0) + _DIGITS[ones]).rstrip("零")
    else:
        text = {"decimalZero": f"{value:02}", "none": ""}.get(style, str(value))
    return text.lower() if style.startswith("lower") else text
