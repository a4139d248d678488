"""`rw.patch`: how long it takes, and what it does to a model's speed."""

import time

import torch
import transformers

import ropewalk as rw
from bench.report import heading, row
from ropewalk._timing import duration
from ropewalk.hf.comparing import Comparison

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Other conventions, at their configs' default heads but with few layers and random weights.
SMALL = {"num_hidden_layers": 8, "hidden_size": 512, "intermediate_size": 512, "vocab_size": 512, "pad_token_id": 0}
OTHERS = {
    "qwen3": {},
    "glm4": {},
    "gemma3_text": {},
    "gpt_neox": {"num_attention_heads": 4},
    "gptj": {"num_attention_heads": 4},
    "deepseek_v3": {"num_attention_heads": 16, "num_key_value_heads": 16, "first_k_dense_replace": 8},
}


def _row(label, model):
    comparison = Comparison(model)  # which checks the outputs
    rw.unpatch(comparison.patched)
    start = time.perf_counter()
    rw.patch(comparison.patched)
    seconds = time.perf_counter() - start
    timed = [each for each in comparison.rows(512) if each.seconds]
    row(label, duration(seconds), *(f"{each.stock / each.patched:.2f}x" for each in timed))


def patching():
    transformers.logging.set_verbosity_error()
    heading("Patched models", "model", "`patch`", "rotation, prefill", "rotation, decoding", "prefill", "decoding")
    _row("SmolLM2-135M", rw.hf.load(MODEL, device="cpu", dtype=torch.float32)[0])
    for name, settings in OTHERS.items():
        config = transformers.AutoConfig.for_model(name, **SMALL, **settings)
        _row(name, transformers.AutoModelForCausalLM.from_config(config).eval())
