"""What a config does not say, by the `model_type` of the text model. `tests/configs/census.py` measures all of it."""

from collections.abc import Callable
from typing import Any, NamedTuple

Config = Any  # one of transformers' config objects, as one layer sees it
Block = dict[str, Any]  # rope parameters


class Family(NamedTuple):
    """How a model differs from Llama."""

    pairing: str = "half"
    latent: bool = False  # DeepSeek's attention: qk_rope_head_dim rotated channels after qk_nope_head_dim others
    tail: bool = False  # the rotated channels come last
    backwards: bool = False
    allocation: str | None = None  # of pairs to axes
    sections: tuple[int, ...] = ()  # where the config has no mrope_section
    fraction: float = 1.0  # where the config has no partial_rotary_factor
    states_width: bool = False  # as rotary_dim, and not as a fraction
    rotates: Callable[[Config, int], object] = lambda config, layer: True
    block: Callable[[Config, int], Block] | None = None  # where it is not simply in rope_parameters


def _slides(config: Config, layer: int) -> bool:
    return config.layer_types[layer] == "sliding_attention"


def _windowed(config: Config, layer: int) -> bool:
    return config.sliding_window is not None and _slides(config, layer)


def _cohere2_moe(config: Config, layer: int) -> bool:
    forced = config.mlp_layer_types[layer] == "dense" and config.prefix_dense_sliding_window_pattern == 1
    return forced or _windowed(config, layer)


def _own_theta(config: Config, layer: int) -> Block:
    return config.rope_parameters | {"rope_theta": config.layer_rope_theta[layer]}


def _molmo2(config: Config, layer: int) -> Block:
    block = config.rope_parameters
    return block if layer in config.rope_scaling_layers else {"rope_theta": block["rope_theta"]}


def _dbrx(config: Config, layer: int) -> Block:
    # The published configs keep the base here, where transformers 5 no longer looks.
    theta = getattr(config.attn_config, "rope_theta", None)
    return config.rope_parameters | ({"rope_theta": theta} if theta else {})


_ADJACENT = Family("adjacent")
_CHUNKED = Family(allocation="chunked", sections=(16, 24, 24))
_GLM = Family(allocation="chunked", sections=(8, 12, 12))
_INTERLEAVED = Family(allocation="interleaved", sections=(24, 20, 20))
_LATENT = Family("adjacent", latent=True)
_MARKED = Family(rotates=lambda config, layer: config.no_rope_layers[layer])  # despite the name, 1 means rotated
_BY_THETA = Family(rotates=lambda config, layer: config.layer_rope_theta[layer])

_LIKE_LLAMA = """
    apertus apertus1p5_text arcee aria_text bamba beam bitnet chameleon cohere_asr_v2_decoder csm cwm
    deepseek_ocr2_text dia_decoder diffllama diffusion_gemma_text doge dory dots1 embedding_gemma2_text
    emu3_text_model esmc eurobert evolla exaone falcon falcon_h1 flex_olmo gemma gemma2 gemma3_text gemma3n_text
    gemma4_text gemma4_unified_text glm4_moe gpt_neox gpt_neox_japanese gpt_oss granite granite4_vision_text
    granite_docling_text granitemoe granitemoeshared gte higgs_audio_v2 hrm_text hunyuan_v1_dense hunyuan_v1_moe hy_v3
    hyperclovax idefics internlm3 iquestcoder jais2 jetmoe jina_embeddings_v3 kyutai_speech_to_text laguna lfm2
    lfm2_moe lfm3 llama mellum minicpm5_moe minimax minimax_m2 minimax_m3_vl_text ministral ministral3 mistral mixtral
    modernbert modernbert-decoder molmo3_text moshi nemotron nomic_bert olmo olmo2 olmo3 olmoe param2moe persimmon phi
    phi3 phi4_multimodal phimoe qwen2 qwen2_moe qwen3 qwen3_moe qwen3_next recurrent_gemma sarvam_moe seed_oss
    solar_open stablelm starcoder2 step3p5 t5_gemma_module t5gemma2_decoder ultrabert unlimited_ocr_text vaultgemma
    voxtral_realtime_text zaya
"""
_TABLE = {
    _LIKE_LLAMA: Family(),
    "cohere ergo ernie4_5 ernie4_5_moe glm glm4 helium openai_privacy_filter moonshine moonshine_streaming": _ADJACENT,
    "gptj codegen": _ADJACENT._replace(states_width=True, block=lambda config, layer: {"rope_theta": 10_000.0}),
    "nanochat": Family(backwards=True),
    "mimo_v2_flash": Family(fraction=0.334),
    "dbrx": Family(block=_dbrx),
    "molmo2_text": Family(block=_molmo2),
    # Latent attention. Where the config class has rope_interleave, that sets the pairing.
    """axk1 axk2 bailing_hybrid deepseek_v2 deepseek_v3 deepseek_v32 dots3_note_text glm4_moe_lite glm_moe_dsa
    longcat_flash mistral4 sarvam_mla youtu""": _LATENT,
    "hy_v4 minicpm3": Family(latent=True),
    "deepseek_v4": _ADJACENT._replace(
        tail=True, block=lambda config, layer: config.rope_parameters["main" if _slides(config, layer) else "compress"]
    ),
    # Layers without rotation.
    "afmoe lara_mini kolibri1_1": Family(rotates=_slides),
    "flint": Family(rotates=_windowed),
    "cohere2": _ADJACENT._replace(rotates=_windowed),
    "cohere2_moe": _ADJACENT._replace(rotates=_cohere2_moe),
    "exaone4 exaone_moe kolibri1": Family(
        rotates=lambda config, layer: config.sliding_window is None or _slides(config, layer)
    ),
    "smollm3": _MARKED,
    "llama4_text": _MARKED._replace(pairing="adjacent"),
    "muse_glimmer_text muse_spark_text": _BY_THETA,
    "granite_swa granitemoe_swa": _BY_THETA._replace(block=_own_theta),
    "mllama_text_model": Family(rotates=lambda config, layer: layer not in config.cross_attention_layers),
    "olmo_hybrid": Family(rotates=lambda config, layer: (config.rope_parameters or {}).get("rope_theta")),
    "granitemoehybrid": Family(rotates=lambda config, layer: config.position_embedding_type == "rope"),
    "zamba2": Family(rotates=lambda config, layer: config.use_mem_rope),
    "esm": Family(
        rotates=lambda config, layer: config.position_embedding_type == "rotary",
        block=lambda config, layer: {"rope_theta": config.rope_theta},
    ),
    "glm5_next_text": Family(rotates=lambda config, layer: False),
    # Several axes.
    "paddleocr_vl_text qwen2_5_omni_text qwen2_5_vl_text qwen2_vl_text": _CHUNKED,
    "glm4v_moe_text glm_image_text": _GLM,
    "glm4v_text glm_ocr_text": _GLM._replace(pairing="adjacent"),
    "cohere_compass_text cosmos3_edge_text qwen3_omni_moe_text qwen3_vl_moe_text qwen3_vl_text": _INTERLEAVED,
    "qwen3_5_moe_text qwen3_5_text qwen4_exp_text qwen4_moe_text qwen4_text": _INTERLEAVED._replace(
        sections=(11, 11, 10)
    ),
    "hy_v4_vl_text": _INTERLEAVED._replace(latent=True),
    "ernie4_5_vl_moe_text": Family("adjacent", allocation="time last", sections=(22, 22, 20)),
    "neomme": Family(allocation="alternating"),
}
FAMILIES = {name: family for names, family in _TABLE.items() for name in names.split()}

# Models that transformers does not know by name, but whose published code rotates as one that it knows.
ALIASES = {"internlm2": "llama", "kimi_k2": "deepseek_v3", "phi3_v": "phi3", "phi4": "phi3"}

REFUSALS = {
    "baichuan": "uses RoPE at 7B and ALiBi at 13B, and only its remote code says which; use rw.rope or ALiBi yourself",
    "hunyuan_vl_text": "gives the two channels of a pair different axes, which is not a rotation",
    "inkling2_text": "adds a learned relative bias to its text layers' scores, and does not rotate them",
    "mistral_large4_text": "learns its frequencies, so they are in the checkpoint; pass them to rw.Rotary",
}

ALIBI = ("bloom", "mpt")
SINUSOIDAL = ("fsmt", "m2m_100", "marian", "nllb-moe", "pegasus", "pegasus_x", "speech_to_text", "xglm")
