"""Makes checkpoints of any size with random weights, and pictures to show them."""

import json
import math

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from ropewalk.apps.perception.config import Config
from tests.perception.plain import Plain

VARIANTS = {
    "perception": {"architectures": ["FalconPerceptionForSegmentation"]},
    "300m": {"architectures": ["FalconPerceptionForSegmentation"], "do_segmentation": False},
    "ocr": {"architectures": ["FalconOCRForCausalLM"]},
}
TINY = {
    **{"dim": 40, "n_layers": 2, "n_heads": 6, "n_kv_heads": 2, "head_dim": 16, "ffn_dim": 36, "vocab_size": 300},
    **{"coord_enc_dim": 16, "coord_dec_dim": 24, "coord_out_dim": 128, "segm_out_dim": 24, "max_seq_len": 2048},
    **{"size_enc_dim": 12, "size_dec_dim": 20, "size_out_dim": 64},
}
ROLES = ["image", "image_cls", *(f"image_reg_{n}" for n in (1, 2, 3, 4)), "end_of_image"]
ROLES += ["coord", "size", "seg", "end_of_query"]
SPECIAL = ["end_of_text", *ROLES, "start_of_query", "REF_SEG", "OCR_PLAIN", "presence", "begin"]
WORDS = "Segment Ġthese Ġexpressions Ġin Ġthe Ġimage Extract Ġtext Ġcontent Ġfrom Ġthis red Ġcar"


def make(folder, variant, sizes=TINY, *, seed=0, endless=False):
    """A model that finds objects answers presence, then centre, size and mask, until by chance it ends."""
    folder.mkdir(parents=True, exist_ok=True)
    settings = VARIANTS[variant] | sizes
    config, generator = Config.from_dict(settings), torch.Generator().manual_seed(seed)
    weights = {}
    for name, shape in config.shapes().items():
        weights[name] = tensor = torch.randn(shape, generator=generator)
        if len(shape) == 1 and name.endswith("weight"):
            tensor.mul_(0.1).add_(1)
        elif len(shape) > 1 and not any(word in name for word in ("freqs", "embed", "basis")):
            tensor /= math.sqrt(tensor[0].numel())
    if variant != "ocr":
        _steer(weights, endless)
    save_file(weights, folder / "model.safetensors")

    pieces = [f"<|{name}|>" for name in SPECIAL] + sorted(pre_tokenizers.ByteLevel.alphabet()) + WORDS.split()
    tokenizer = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, [], ignore_merges=True))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(pieces[: len(SPECIAL)])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(settings))
    (folder / "special_tokens_map.json").write_text(json.dumps({f"{role}_token": f"<|{role}|>" for role in ROLES}))
    return folder


def _steer(weights, endless):
    """Four channels, which no layer writes, carry from each token to the output what must come next."""
    embeddings, output, token = weights["tok_embeddings.weight"], weights["output.weight"], SPECIAL.index
    for name, tensor in weights.items():
        if name.endswith(("wo.weight", "w2.weight", "transform.weight", "projector.weight")) and "decoder" not in name:
            tensor[:4] = 0
    embeddings[:, :4] = output[:, :4] = 0
    for channel, following in enumerate(("presence", "coord", "size", "seg")):
        output[token(following), channel] = 1000
    embeddings[token("REF_SEG"), 0] = embeddings[token("presence"), 1] = embeddings[token("seg"), 1] = 1
    for head, channel in (("coord", 2), ("size", 3)):
        weights[f"{head}_encoder.embed.weight"][0] = 0  # so that its cosine is 1
        weights[f"{head}_encoder.transform.weight"][channel, 0] = 1
    if not endless:
        embeddings[token("seg"), 4:] *= 0.05  # so that what came before decides
        output[token("end_of_query"), 1] = 1000


def plain_model(folder, dtype=torch.float64):
    """With the function that encodes a prompt's text."""
    config = Config.from_dict(json.loads((folder / "config.json").read_text()))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    model = Plain(config, load_file(folder / "model.safetensors"), tokenizer.token_to_id, dtype)
    return model, lambda text: tokenizer.encode(text, add_special_tokens=False).ids


def finding(query):
    return f"Segment these expressions in the image:<|start_of_query|>{query}<|REF_SEG|>"


def reading(kind="text"):
    return f"Extract the {kind} content from this image.\n<|OCR_PLAIN|>"


def picture(width, height, seed=0):
    blots = np.random.default_rng(seed).integers(0, 256, (4, 5, 3), np.uint8)
    return Image.fromarray(blots).resize((width, height), Image.Resampling.BICUBIC)
