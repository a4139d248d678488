"""What each family needs beyond the general rules. A family that is not listed needs nothing."""

from . import images
from .configs import HEAD_DIM, VOCAB, WIDTH
from .inputs import audio_prompt, both, decoder_text, ids, noise, protein_and_text, protein_atoms, speech_prompt, text


class Recipe:
    """An input function, the class and output field if not the usual ones, and settings for `shrink`."""

    def __init__(self, inputs=None, *, model=None, output=None, generates=True, **settings):
        self.inputs = inputs
        self.model = model
        self.output = output
        self.generates = generates
        self.settings = settings


def _mrope(*sections, **settings):
    """Most configs leave the sections to a default in the model, which fits only the full head size."""
    return {"rope": {"mrope_section": list(sections)}, **settings}


_CHUNKED = _mrope(16, 24, 24)
_INTERLEAVED = _mrope(24, 20, 20)
# A quarter of the head rotates, and three axes need more than 4 pairs.
_QWEN3_5 = _mrope(11, 11, 10, head_dim=64)
_GLM = {"rope": {"mrope_section": [8, 12, 12], "partial_rotary_factor": 0.5}}
_GEMMA4 = {"global_head_dim": 64}
_HYBRID = ["linear_attention", "full_attention"] * 2
_SAM_TOWER = {"image_size": 64, "window_size": 2, "output_channels": 32, "downsample_channels": [32, WIDTH]}
_SAM3_TOWER = {
    "backbone_config": {"image_size": 112, "pretrain_image_size": 56, "window_size": 4},
    "backbone_feature_sizes": [[32, 32], [16, 16], [8, 8]],
}
_HIERA = {
    "model_type": "sam2_vision_model",
    "backbone_channel_list": [128, 64, 32, 16],
    "backbone_feature_sizes": [[32, 32], [16, 16], [8, 8]],
    "backbone_config": {
        "hidden_size": 16,
        "embed_dim_per_stage": [16, 32, 64, 128],
        "blocks_per_stage": [1, 1, 1, 1],
        "image_size": [128, 128],
    },
}
_SAM2 = {"image_size": 128, "prompt_encoder_config": {"image_size": 128}, "memory_attention_rope_feat_sizes": [8, 8]}
_ADAPTER = {"vision_feature_layer": [3, 1]}
_DAC = {"dac_config": {"encoder_hidden_size": 4, "decoder_hidden_size": 32, "downsampling_ratios": [2, 4]}}
# The default tower needs timm; any image classifier can stand in for it.
_FRAMES = {"vision_config": {"model_type": "vit", "image_size": 32, "num_labels": 16}}
_PICTURE = noise(pixel_values=[3, 64, 96])
_IMAGE_PAIR = noise(pixel_values=[2, 3, 64, 96])
_WAVE = noise(input_values=[1, 7 * 1920])
_CLIP = noise(pixel_values_videos=[12, 3, 32, 32])
_XCODEC = noise(input_values=[1, 12 * 320], input_features=[12, 160])
_ROTARY = {"position_embeddings_type": "rotary"}

_TABLE = {
    # Text: default configs that do not build, or have no rotary layer.
    "bamba": Recipe(attn_layer_indices=[1, 3]),
    # The stock model cannot make a cache from its own config.
    "blt": Recipe(use_cache=False),
    "dbrx": Recipe(attn_config={"rope_theta": 10000.0, "clip_qkv": 8.0}),
    "deepseek_v2": Recipe(num_experts_per_tok=2),
    "deepseek_v4": Recipe(
        ids(input_ids=[40]),
        head_dim=64,
        o_groups=2,
        index_topk=4,
        compress_rates={"compressed_sparse_attention": 4, "heavily_compressed_attention": 8},
    ),
    "dory": Recipe(n_input_layers=1, n_recurrent_layers=None, n_output_layers=1),
    "dots1": Recipe(n_routed_experts=4, n_shared_experts=1, num_experts_per_tok=2),
    "esm": Recipe(vocab_size=33, pad_token_id=1, mask_token_id=32, position_embedding_type="rotary"),
    "esmfold2": Recipe(
        protein_atoms,
        output="distogram_logits",
        single_inputs_size=WIDTH + 67,
        pairwise_hidden_size=32,
        num_loops=1,
    ),
    "evolla": Recipe(protein_and_text, model="EvollaForProteinText2Text", aligner_num_add_layers=2),
    "falcon_h1": Recipe(mamba_d_head="auto"),
    # The vision tower of the full model needs timm.
    "gemma3n": Recipe(model="Gemma3nForCausalLM", intermediate_size=WIDTH, num_kv_shared_layers=0),
    "granitemoehybrid": Recipe(layer_types=_HYBRID, position_embedding_type="rope"),
    "hrm_text": Recipe(num_hidden_layers=2, num_layers_per_stack=None, L_cycles=1, L_bp_cycles=[1]),
    "hunyuan_v1_dense hunyuan_v1_moe ministral": Recipe(head_dim=HEAD_DIM),
    "kolibri1_1": Recipe(index_layers=None, kv_source_layers=None, index_num_heads=2),
    "lfm2_moe": Recipe(layer_types=["conv", "full_attention"] * 2),
    "muse_glimmer_assistant": Recipe(
        noise(noise_embeds=[6, WIDTH], context_hidden_states=[12, WIDTH]), target_layer_ids=[1]
    ),
    "nemotron": Recipe(num_key_value_heads=2),
    "neomme": Recipe(images.two_axis_text, residual_multiplier=1.0),
    "t5gemma t5gemma2": Recipe(both(text, decoder_text)),
    "timesfm2_5": Recipe(
        noise(past_values=[448]), model="TimesFm2_5ModelForPrediction", output="mean_predictions", context_length=448
    ),
    "zamba2": Recipe(use_mem_rope=True, chunk_size=16),
    # Vision and language.
    "qwen2_vl qwen2_5_vl": Recipe(images.grid_video, text_config=_CHUNKED),
    "qwen3_vl qwen3_vl_moe qwen4 qwen4_moe": Recipe(images.grid_video_frames, text_config=_INTERLEAVED),
    "qwen3_5 qwen3_5_moe": Recipe(images.grid_video_frames, text_config=_QWEN3_5),
    "qwen4_exp": Recipe(
        images.grid_video_frames,
        text_config=_mrope(24, 20, 20, indexer_n_heads=16, indexer_kv_heads=1, indexer_head_dim=HEAD_DIM)
        | {"indexer_budget": 8, "indexer_compress_ratio": 4},
    ),
    "qwen2_5_omni": Recipe(
        images.omni_image,
        model="Qwen2_5OmniThinkerForConditionalGeneration",
        text_config=_CHUNKED,
        vision_start_token_id=VOCAB - 1,
    ),
    "qwen3_omni_moe": Recipe(
        images.omni_image,
        model="Qwen3OmniMoeThinkerForConditionalGeneration",
        text_config=_INTERLEAVED,
        vision_start_token_id=VOCAB - 1,
    ),
    "glm4v glm4v_moe glm_ocr": Recipe(images.glm_video, text_config=_GLM),
    "glm_image": Recipe(images.glm_image, text_config=_GLM, vq_config={"latent_channels": WIDTH}),
    "apertus1p5": Recipe(
        image_token_offset=128,
        audio_token_offset=160,
        vision_config={"codebook_size": 32, "latent_channels": 32},
        audio_config={"codebook_size": 32},
    ),
    "chameleon": Recipe(vocabulary_map={"<image>": VOCAB - 1}),
    "emu3": Recipe(vocabulary_map={"<image>": VOCAB - 1, "<|extra_200|>": VOCAB - 2}),
    "cohere_compass": Recipe(
        text_config=_INTERLEAVED
        | {
            "layer_types": ["sliding_attention"] * 3 + ["full_attention"],
            "rope_parameters": {
                "sliding_attention": {"rope_type": "default", "rope_theta": 10000.0},
                "full_attention": None,
            },
        }
    ),
    "deepseek_ocr2": Recipe(
        images.square_image,
        text_config={"mlp_layer_types": ["dense"] + ["sparse"] * 3, "num_experts_per_tok": 2},
        vision_config={"sam_config": _SAM_TOWER},
    ),
    "diffusion_gemma": Recipe(
        both(images.gemma4_image, decoder_text),
        model="DiffusionGemmaForBlockDiffusion",
        canvas_length=12,
        text_config=_GEMMA4 | {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    ),
    "dots3_note": Recipe(
        images.image_and_sound,
        text_config={f"swa_{name}": 4 for name in ("num_attention_heads", "num_key_value_heads")}
        | {f"swa_{name}": 32 for name in ("q_lora_rank", "kv_lora_rank", "head_dim", "v_head_dim")}
        | {"swa_qk_nope_head_dim": 24},
    ),
    "embedding_gemma2": Recipe(images.gemma4_image, text_config=_GEMMA4, vision_config={"model_type": "gemma4_vision"}),
    "ernie4_5_vl_moe": Recipe(text_config=_mrope(22, 22, 20, moe_intermediate_size=[64, 32])),
    "gemma4": Recipe(images.gemma4_image, text_config=_GEMMA4, vision_config={}),
    "gemma4_unified": Recipe(text_config=_GEMMA4),
    "granite4_vision": Recipe(deepstack_layer_map=[[-1, 0]], downsample_rate="1/7", spatial_target_layers=[1]),
    "granite_docling": Recipe(text_config={"attention_multiplier": 0.2, "embedding_multiplier": 1.0}),
    "hy_v4_vl": Recipe(images.grid_image_lines),
    "hunyuan_vl": Recipe(
        images.grid_image_lines,
        text_config=_mrope(16, 16, 16, 16, head_dim=HEAD_DIM),
        vision_config={"max_image_size": 256},
    ),
    "idefics": Recipe(images.idefics_image, model="IdeficsForVisionText2Text", vision_config={"image_size": 28}),
    "inkling2": Recipe(images.grid_image_channels_last),
    "kimi_k25": Recipe(images.grid_image_unflattened),
    "llama4": Recipe(
        images.square_image,
        vision_config={"image_size": 56, "hidden_size": 64, "intermediate_size": 256, "vision_output_dim": WIDTH},
    ),
    "minimax_m3_vl": Recipe(
        text_config={"layer_types": ["full_attention", "indexed_attention"] * 2, "index_n_heads": 2}
        | {"index_block_size": 4, "index_topk_blocks": 3}
    ),
    "mistral_large4": Recipe(images.pixtral_image),
    "molmo2": Recipe(adapter_config=_ADAPTER),
    "molmo3": Recipe(
        images.molmo3_image,
        adapter_config=_ADAPTER,
        vision_config={"image_size": [56, 56], "num_position_embeddings": 16},
    ),
    "muse_glimmer": Recipe(out_hidden_size=4 * WIDTH),
    "muse_spark": Recipe(
        out_hidden_size=4 * WIDTH, text_config={"qk_scale_factor": 2.0}, audio_config={"hidden_sizes": (8, 8, 8, 8)}
    ),
    "ovis2_5": Recipe(images.bracketed_image),
    "phi4_multimodal": Recipe(audio_config={"ext_pw_out_channel": WIDTH, "depthwise_separable_out_channel": WIDTH}),
    "paddleocr_vl": Recipe(images.grid_image_unflattened, text_config=_CHUNKED),
    "pi05": Recipe(images.robot_observation, chunk_size=6, vlm_config={"vision_config": {"image_size": 28}}),
    "step3p7": Recipe(images.square_image, text_config={"sliding_window": 512}, vision_config={"image_size": 112}),
    "unlimited_ocr": Recipe(vision_config={"sam_config": _SAM_TOWER}),
    "video_llama_3": Recipe(images.grid_image_merged),
    # Vision alone.
    "dinov3_vit pixtral": Recipe(_PICTURE),
    "sapiens2": Recipe(_PICTURE, num_key_value_heads_per_layer=[4, 2, 2, 4]),
    # The features, because the matches made from them jump under rounding noise.
    "efficientloftr": Recipe(
        _IMAGE_PAIR,
        output="feature_maps",
        stage_num_blocks=[1, 1, 1, 1],
        out_features=[16, 32, 64, WIDTH],
        num_attention_heads=8,
    ),
    "eomt_dinov3": Recipe(noise(pixel_values=[3, 64, 64]), output="masks_queries_logits", image_size=64, num_queries=4),
    "lightglue": Recipe(_IMAGE_PAIR, output="matching_scores", filter_threshold=0.0),
    "mlcd": Recipe(noise(pixel_values=[3, 56, 84])),
    "sam3": Recipe(images.sam3_image, output="pred_masks", vision_config=_SAM3_TOWER),
    "sam2_video": Recipe(images.tracked_video, output="pred_masks", vision_config=_HIERA, **_SAM2),
    "edgetam_video": Recipe(
        images.tracked_video,
        output="pred_masks",
        vision_config=_HIERA,
        perceiver_resampler_attention_head_dim=64,
        memory_attention_rope_k_sizes=[4, 4],
        perceiver_resampler_num_latents=16,
        perceiver_resampler_num_latents_2d=16,
        **_SAM2,
    ),
    "sam3_tracker_video": Recipe(
        images.tracked_video,
        output="pred_masks",
        vision_config=_SAM3_TOWER,
        image_size=112,
        prompt_encoder_config={"image_size": 112},
        memory_attention_rope_feat_sizes=[8, 8],
    ),
    "vjepa2": Recipe(noise(pixel_values_videos=[4, 3, 64, 64]), crop_size=64, frames_per_clip=4),
    # Audio.
    "clvp": Recipe(
        both(text, noise(input_features=[80, 16])),
        output="text_embeds",
        # The stock generate fails unless asked to return a dict.
        generates=False,
        decoder_config={"num_mel_attn_blocks": 1},
    ),
    "cohere_asr_v2": Recipe(
        both(noise(input_features=[96, 128]), decoder_text),
        alignment_head_config={"word_timestamp_layer": 1, "word_boundary_layer": 2},
    ),
    "dia": Recipe(both(text, ids(decoder_input_ids=[12, 9]))),
    "glmasr": Recipe(audio_prompt(128, 48, frames=48), audio_config={"intermediate_size": 4 * WIDTH}),
    # Its forward takes text and audio codes stacked, and its generate takes them apart.
    "kyutai_speech_to_text": Recipe(ids(input_ids=[14, 5]), generates=False),
    "lasr": Recipe(noise(input_features=[64, 128])),
    "liquid_codec": Recipe(noise(input_features=[1923, 72]), output="audio_values"),
    "mimi pocket_tts_audio_tokenizer": Recipe(_WAVE, output="audio_values"),
    "moonshine": Recipe(
        both(noise(input_values=[6000]), decoder_text), encoder_num_key_value_heads=4, decoder_num_key_value_heads=4
    ),
    "moonshine_streaming": Recipe(both(noise(input_values=[4800]), decoder_text), num_key_value_heads=4, head_dim=40),
    "moshi": Recipe(both(text, ids(user_audio_codes=[4, 14], moshi_audio_codes=[4, 14]))),
    "musicflamingo": Recipe(audio_prompt(128, 48, frames=48), audio_config={"max_source_positions": 24}),
    "nemotron3_5_transcribe": Recipe(
        audio_prompt(96, 128, frames=96),
        text_config={"layers_block_type": ["linear_attention", "full_attention", "moe"]},
    ),
    "nemotron3_diarization": Recipe(noise(input_features=[96, 128])),
    # These two rotate by the index of the head, not of the frame, so the rotation cancels in every score.
    "neucodec xcodec2": Recipe(_XCODEC, output="audio_values", encoder_hidden_size=4, quantization_dim=2 * WIDTH),
    "pe_audio": Recipe(both(text, noise(input_values=[1, 96])), output="audio_embeds", audio_config=_DAC),
    "pe_video": Recipe(both(text, _CLIP), output="video_embeds", video_config=_FRAMES),
    "pe_audio_video": Recipe(
        both(_CLIP, noise(input_values=[1, 96])),
        output="audio_video_embeds",
        audio_video_config={"audio_config": _DAC, "video_config": _FRAMES},
    ),
    "pocket_tts gradium_phonon_tts": Recipe(speech_prompt, output="last_hidden_state"),
    "seamless_m4t": Recipe(
        both(noise(input_features=[24, 160]), decoder_text), model="SeamlessM4TForSpeechToText", **_ROTARY
    ),
    # Its forward wants as much audio as text, and its generate wants more.
    "voxtral_realtime": Recipe(both(text, noise(input_features=[128, 14 * 8])), generates=False),
    "wav2vec2_bert": Recipe(noise(input_features=[14, 160]), vocab_size=32, **_ROTARY),
    "wav2vec2_conformer": Recipe(noise(input_values=[4800]), vocab_size=32, conv_dim=[32] * 7, **_ROTARY),
}

RECIPES = {family: recipe for families, recipe in _TABLE.items() for family in families.split()}
