"""Turns documents and a question into token ids. Only the chat template can produce a special token."""

import re
from typing import Any

_TEXT, _QUESTION = "ROPEWALK_TEXT", "ROPEWALK_QUESTION"
_REQUEST = f"{_TEXT}Answer the question from the text above. Be brief.\n\nQuestion: {_QUESTION}"

# Started like this, a small model gives the fact, where otherwise it often repeats the question.
_LEAD_IN = "The answer is:"
_WANTS_FACT = re.compile(r"(?i)\b(?:who[ms]?e?|when|where|which|what|how (?:many|much|long|old|far|often))\b")
_WANTS_PROSE = re.compile(
    r"(?i)\b(?:why|says?|about\W*$|differ|compar|explain|summar|describe\b|happens?\b|list\b|section)"
)


class Prompts:
    """A prompt is `opening`, the encoded documents, and `closing(question)`; so questions can share a cache."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.is_chat = bool(tokenizer.chat_template)
        if self.is_chat:
            turn = [{"role": "user", "content": _REQUEST}]
            frame = tokenizer.apply_chat_template(
                turn, tokenize=False, add_generation_prompt=True, enable_thinking=False
            )
        else:
            starts_itself = tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
            frame = f"{tokenizer.bos_token if starts_itself else ''}{_REQUEST}\nAnswer:"
        opening, between, end = re.split(f"{_TEXT}|{_QUESTION}", frame)
        self.opening, self._end = (tokenizer.encode(text, add_special_tokens=False) for text in (opening, end))
        self._between = between
        # split_special_tokens misses added tokens that are not flagged special, such as Qwen's <think>.
        marks = [mark for mark in tokenizer.get_added_vocab() if re.fullmatch(r"[<\[].+[>\]]", mark)]
        inside = "|".join(re.escape(mark[1:]) for mark in marks) or "(?!)"
        self._inside_mark = re.compile(rf"(?<=[<\[])(?={inside})")

    def encode(self, text: str) -> list[int]:
        pieces = self._inside_mark.split(text.encode(errors="replace").decode())
        encoded = self._tokenizer(pieces, add_special_tokens=False, split_special_tokens=True, verbose=False)
        return [token for piece in encoded["input_ids"] for token in piece]

    def closing(self, question: str) -> list[int]:
        leads_in = self.is_chat and _WANTS_FACT.search(question) and not _WANTS_PROSE.search(question)
        return self.encode(self._between + question.strip()) + self._end + (self.encode(_LEAD_IN) if leads_in else [])
