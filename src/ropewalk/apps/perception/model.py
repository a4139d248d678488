"""`Falcon`: from images and queries to answers."""

import io
import math
import os
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, overload

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate
from tqdm import tqdm

from ropewalk._checks import one_of
from ropewalk._devices import usable
from ropewalk.apps._pictures import Picture, read_image
from ropewalk.apps.perception.caches import ImageCache
from ropewalk.apps.perception.checkpoint import Checkpoint
from ropewalk.apps.perception.config import PATCH
from ropewalk.apps.perception.decoding import Reply, decode
from ropewalk.apps.perception.heads import Heads
from ropewalk.apps.perception.images import to_pixels
from ropewalk.apps.perception.layers import finite
from ropewalk.apps.perception.masks import Mask, suppress
from ropewalk.apps.perception.options import Options
from ropewalk.apps.perception.results import Answer, BatchError, Instance, TokenLimitWarning
from ropewalk.apps.perception.transformer import Transformer
from ropewalk.apps.perception.upsampler import Upsampler

_QUERIES = 16  # decoded together, for each image


@dataclass(eq=False)
class EncodedImage:
    """From `Falcon.encode`. It stands in for the image, and keeps the work that its queries share."""

    file: str | None
    size: tuple[int, int]
    """Width and height of the original, upright."""
    _canvas: int = field(repr=False)
    _pixels: Tensor = field(repr=False)
    _model: "Falcon" = field(repr=False)
    _cache: ImageCache | None = field(default=None, repr=False)
    _features: dict[int, Tensor] = field(default_factory=dict, repr=False)


Source = Picture | EncodedImage


def load(
    model: str | os.PathLike[str],
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype = "float32",
    task: str | None = None,
    progress: bool = False,
) -> "Falcon":
    """The model of a folder or a hub id, by default on the accelerator if there is one.

    With `task`, a model that cannot do it is refused before its weights are fetched. With `progress`, the model shows
    what it is doing on standard error, if that is a terminal.
    """
    precision = getattr(torch, one_of("dtype", str(dtype).removeprefix("torch."), ("float32", "bfloat16", "float16")))
    device, checkpoint = usable(device), Checkpoint(model)
    if task is not None:
        checkpoint.config.require(one_of("task", task, ("detect", "segment", "ocr")))
    return Falcon(checkpoint, device, precision, progress)


class Falcon:
    """Any of the three variants, from `load`.

    One image and one query give an `Answer`. A list of either gives a list: every query for the first image, then for
    the second, and so on. An image is a path, a Pillow image or an `EncodedImage`. `options` are those of `Options`.
    """

    def __init__(self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, progress: bool) -> None:
        self.config, self.device, self.dtype = checkpoint.config, device, dtype
        self._vocabulary, weights = checkpoint.vocabulary(), checkpoint.weights()
        self._transformer = Transformer(self.config, weights, self._vocabulary, device, dtype)
        self._heads, self._upsampler = Heads(self.config, weights, device), Upsampler(weights, device)
        self._bar = partial(tqdm, leave=False, disable=None if progress else True)

    @torch.inference_mode()
    def encode(self, image: Picture, *, min_size: int | None = None, max_size: int | None = None) -> EncodedImage:
        """Reads an image through the model now, so that later queries on it are quick."""
        encoded = self._open(image, Options.checked(self.config.tasks[0], min_size=min_size, max_size=max_size))
        self._prefill(encoded)
        return encoded

    @overload
    def detect(self, image: Source, query: str, **options: Any) -> Answer: ...
    @overload
    def detect(self, image: Source | Iterable[Source], query: Iterable[str], **options: Any) -> list[Answer]: ...
    def detect(self, image: Any, query: Any, **options: Any) -> Any:
        """A box for each object that `query` describes."""
        return self._ask("detect", image, query, options)

    @overload
    def segment(self, image: Source, query: str, **options: Any) -> Answer: ...
    @overload
    def segment(self, image: Source | Iterable[Source], query: Iterable[str], **options: Any) -> list[Answer]: ...
    def segment(self, image: Any, query: Any, **options: Any) -> Any:
        """A box and a mask for each object that `query` describes."""
        return self._ask("segment", image, query, options)

    @overload
    def ocr(self, image: Source, *, kind: str = "text", **options: Any) -> Answer: ...
    @overload
    def ocr(self, image: Iterable[Source], *, kind: str = "text", **options: Any) -> list[Answer]: ...
    def ocr(self, image: Any, *, kind: str = "text", **options: Any) -> Any:
        """The text of a page, or of a crop that holds one `kind` of content, such as a table or a formula."""
        return self._ask("ocr", image, kind, options)

    def _ask(self, task: str, image: Any, query: Any, given: dict[str, Any]) -> Answer | list[Answer]:
        self.config.require(task)
        options = Options.checked(task, **given)
        one_image, one_query = (not _is_list(each) for each in (image, query))
        to_prompt = self._vocabulary.read_prompt if task == "ocr" else self._vocabulary.find_prompt
        prompts = [(text, to_prompt(text)) for text in ([query] if one_query else query)]
        answers: list[Answer] = []
        errors: dict[int, ValueError] = {}
        batch: list[EncodedImage] = []
        for index, source in enumerate([image] if one_image else image):
            try:
                batch.append(self._open(source, options, max((len(prompt) for _, prompt in prompts), default=0)))
            except ValueError as error:
                if one_image:
                    raise
                errors[index] = error
            if len(batch) == options.batch_size:
                answers += self._answer(batch, prompts, options)
                batch = []
        answers += self._answer(batch, prompts, options) if batch else []
        for answer in filter(lambda answer: answer.truncated, answers):
            stop = f"the answer for {answer.query!r} was cut off at the limit of {len(answer.tokens)} tokens"
            warnings.warn(_about(answer.file, stop), TokenLimitWarning, stacklevel=3)
        if errors:
            raise BatchError(errors, answers)
        return answers[0] if one_image and one_query else answers

    def _open(self, source: Source, options: Options, prompt: int = 0) -> EncodedImage:
        """Every fault of an image shows here, before any long computation."""
        if isinstance(source, EncodedImage):
            if source._model is not self:
                raise ValueError("image was encoded by another model; encode it with this one")
            if (options.min_size, options.max_size) != (None, None):
                raise ValueError("image is already encoded; pass min_size and max_size to encode instead")
        elif not isinstance(source, str | os.PathLike | Image.Image):
            raise TypeError(f"image is a {type(source).__name__}; pass a path or a Pillow image (PIL.Image.fromarray)")
        file = os.fspath(source) if isinstance(source, str | os.PathLike) else getattr(source, "file", None)
        try:
            if not isinstance(source, EncodedImage):
                picture, (smallest, largest) = read_image(source), options.sizes
                source = EncodedImage(file, picture.size, largest, to_pixels(picture, smallest, largest), self)
            if options.task == "segment":
                options.check_canvas(source._canvas, max(source._pixels.shape))
            if (room := self._room(source, prompt)) < 1:
                raise ValueError(
                    f"the image and the prompt take {self.config.max_seq_len - room} tokens, and the model holds"
                    f" {self.config.max_seq_len}; shorten the query or lower the largest size"
                )
        except ValueError as error:
            raise ValueError(_about(file, str(error))) from None
        return source

    def _room(self, image: EncodedImage, prompt: int) -> int:
        """How many tokens can follow a prompt of that length."""
        markers = len(self._vocabulary.start) + len(self._vocabulary.image_start)
        return self.config.max_seq_len - markers - image._pixels[::PATCH, ::PATCH, 0].numel() - prompt

    def _prefill(self, image: EncodedImage) -> ImageCache:
        if image._cache is None:
            with self._bar(desc="reading the image", total=self.config.n_layers, unit=" layers") as bar:
                image._cache = self._transformer.read_image(image._pixels, bar.update)
        return image._cache

    @torch.inference_mode()
    def _answer(
        self, images: list[EncodedImage], prompts: list[tuple[str, list[int]]], options: Options
    ) -> list[Answer]:
        replies = [
            [
                Reply(self._prefill(image), prompt, min(options.token_limit, self._room(image, len(prompt))))
                for _, prompt in prompts
            ]
            for image in images
        ]
        for first in range(0, len(prompts), _QUERIES):
            together = [reply for row in replies for reply in row[first : first + _QUERIES]]
            with self._bar(desc="answering", unit=" tokens") as bar:
                masks = options.task == "segment"
                decode(self._transformer, self._heads, together, dedup=options.dedup, masks=masks, tick=bar.update)
        return [
            Answer(
                file=image.file,
                query=query,
                objects=self._objects(image, reply, options),
                text=self._vocabulary.decode(reply.tokens) if options.task == "ocr" else None,
                truncated=reply.tokens[-1] not in self._vocabulary.stops,
                tokens=reply.tokens,
            )
            for image, row in zip(images, replies, strict=True)
            for (query, _), reply in zip(prompts, row, strict=True)
        ]

    def _objects(self, image: EncodedImage, reply: Reply, options: Options) -> list[Instance]:
        if options.task != "segment":
            return [Instance.from_box(box, image.size, None) for box in reply.boxes]
        width, height = image.size
        vectors = self._bar(reply.mask_vectors[: len(reply.boxes)], desc="making masks", unit=" masks")
        masks = [self._mask(image, vector, options) for vector in vectors]
        masks += [Mask(height, width, np.array([height * width]))] * (len(reply.boxes) - len(masks))
        kept = range(len(masks)) if options.nms is None else sorted(suppress(masks, options.nms))
        return [Instance.from_box(reply.boxes[index], image.size, masks[index]) for index in kept]

    def _mask(self, image: EncodedImage, vector: Tensor, options: Options) -> Mask:
        ratio, hidden = options.mask_detail, self._prefill(image).hidden
        assert hidden is not None
        if ratio not in image._features:
            image._features[ratio] = self._upsampler(hidden, image._pixels, image._canvas, ratio)
        # Transposed while it is small, since run lengths go down the columns.
        logits = finite(image._features[ratio] @ vector).T.contiguous()
        logits = interpolate(logits[None, None], image.size, mode="bilinear")[0, 0]
        cut = math.log(options.mask_threshold / (1 - options.mask_threshold))
        return Mask.from_array((logits > cut).cpu().numpy().T)


def _is_list(given: Any) -> bool:
    return isinstance(given, Iterable) and not isinstance(given, str | bytes | np.ndarray | Tensor | io.IOBase)


def _about(file: str | None, message: str) -> str:
    return message if file is None else f"{file}: {message}"
