"""Greedy decoding of a batch, in which some tokens carry a value."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from ropewalk.apps.perception.caches import ImageCache
from ropewalk.apps.perception.heads import Heads, Pair, choose_centre, choose_size
from ropewalk.apps.perception.layers import finite
from ropewalk.apps.perception.transformer import Transformer


@dataclass
class Reply:
    """What the model has said after one prompt."""

    image: ImageCache
    prompt: list[int]
    limit: int
    tokens: list[int] = field(default_factory=list)
    centres: list[Pair] = field(default_factory=list)
    boxes: list[tuple[float, float, float, float]] = field(default_factory=list)  # centre x, y, width, height
    mask_vectors: list[Tensor] = field(default_factory=list)
    _open_box: dict[str, Pair] = field(default_factory=dict)

    def add_value(self, head: str, value: Pair) -> None:
        self._open_box[head] = value
        if head == "coord":
            self.centres.append(value)
        if len(self._open_box) == 2:
            (x, y), (height, width) = self._open_box.pop("coord"), self._open_box.pop("size")
            self.boxes.append((x, y, width, height))


def decode(
    transformer: Transformer,
    heads: Heads,
    replies: list[Reply],
    *,
    dedup: float,
    masks: bool,
    tick: Callable[[], object],
) -> None:
    """Fills in `replies`. Each leaves the batch at its stop token or its limit."""
    vocabulary = transformer.vocabulary
    hidden, texts = transformer.read_prompts([reply.image for reply in replies], [reply.prompt for reply in replies])
    while True:
        tokens = finite(transformer.logits(hidden)).argmax(1)
        x, going = transformer.embeddings[tokens[:, None]], []
        for row, (reply, token) in enumerate(zip(replies, tokens.tolist(), strict=True)):
            reply.tokens.append(token)
            if token in (vocabulary.coord, vocabulary.size):
                head = "coord" if token == vocabulary.coord else "size"
                logits = finite(heads.bins(head, hidden[row, None]))
                value = choose_centre(logits, reply.centres, dedup) if head == "coord" else choose_size(logits)
                reply.add_value(head, value)
                x[row] = heads.embed(head, value)
            elif token == vocabulary.seg and masks:
                reply.mask_vectors.append(heads.mask_vector(hidden[row, None]))
            if token not in vocabulary.stops and len(reply.tokens) < reply.limit:
                going.append(row)
        tick()
        if not going:
            return
        if len(going) < len(replies):
            texts.keep(going)
            x, replies = x[going], [replies[row] for row in going]
        hidden = transformer.read_text(x, texts)
