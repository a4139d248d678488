"""Special tokens by role, and the prompts."""

import json
import re
from typing import Any

from tokenizers import Tokenizer

from ropewalk._checks import one_of
from ropewalk.apps.perception.config import Config

KINDS = (
    *("text", "formula", "table", "caption", "footnote", "list-item"),
    *("page-footer", "page-header", "section-header", "title"),
)


class Vocabulary:
    def __init__(self, description: dict[str, Any], roles: dict[str, Any], config: Config) -> None:
        """`description` is tokenizer.json, and `roles` maps names such as `"coord_token"` to their strings."""
        self._roles = {"eos_token": "<|end_of_text|>"} | roles
        try:
            for token in description.get("added_tokens", ()):
                token["special"] |= token["content"] in roles.values() or bool(re.match(r"<\|.*\|>", token["content"]))
            self._tokenizer = Tokenizer.from_str(json.dumps(description))
        except Exception as error:  # tokenizers raises nothing narrower
            raise ValueError(f"tokenizer.json cannot be loaded: {error}") from None
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._tokenizer.encode_special_tokens = True  # as text: the prompts place the real ones by id
        if (largest := max(self._tokenizer.get_vocab().values(), default=0)) >= config.vocab_size:
            raise ValueError(
                f"tokenizer.json has ids up to {largest}, but config.json has vocab_size={config.vocab_size}"
            )

        added = self._tokenizer.encode("").ids
        self.start = [token for token in added[:1] if self._tokenizer.id_to_token(token) == roles.get("bos_token")]
        self.image_start = [self._role("image_cls"), *(self._role(f"image_reg_{n}") for n in range(1, 5))]
        self._image_end = self._role("end_of_image")
        self.stops = {self._role("eos")}
        if "detect" in config.tasks or "end_of_query_token" in roles:
            self.stops.add(self._role("end_of_query"))
        self.coord, self.size, self.seg = (
            self._role(role) if "detect" in config.tasks else None for role in ("coord", "size", "seg")
        )

    def find_prompt(self, query: str) -> list[int]:
        """What follows the last patch, to find `query`."""
        if not isinstance(query, str):
            raise TypeError(f"query={query!r} must be a string, such as 'the red car'")
        if not query.strip():
            raise ValueError(f"query={query!r} is empty; say what to find, such as 'the red car'")
        if re.search("[\ud800-\udfff]", query):
            raise ValueError(f"query={query!r} is not valid Unicode; pass it as UTF-8")
        request = self._text("Segment these expressions in the image:")
        return [self._image_end, *request, self._id("<|start_of_query|>"), *self._text(query), self._id("<|REF_SEG|>")]

    def read_prompt(self, kind: str) -> list[int]:
        """What follows the last patch, to read a page or a crop of one `kind`."""
        request = self._text(f"Extract the {one_of('kind', kind, KINDS)} content from this image.\n")
        return [self._image_end, *request, self._id("<|OCR_PLAIN|>")]

    def decode(self, tokens: list[int]) -> str:
        words = [token for token in tokens if token not in self.stops]
        return self._tokenizer.decode(words, skip_special_tokens=False).strip()

    def _text(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def _role(self, role: str) -> int:
        text = self._roles.get(f"{role}_token")
        if not isinstance(text, str):
            raise ValueError(f"neither special_tokens_map.json nor tokenizer_config.json names the {role}_token")
        return self._id(text)

    def _id(self, text: str) -> int:
        token = self._tokenizer.token_to_id(text)
        if token is None:
            raise ValueError(f"tokenizer.json lacks the token {text}")
        return token
