"""The decoder's weights in transformers' own blocks."""

import torch
from transformers.models.qwen3_vl.modeling_qwen3_vl import Qwen3VLTextConfig, Qwen3VLTextModel


def as_qwen3(model):
    """Qwen3-VL's text model is Qwen3 with interleaved MRoPE."""
    sizes = model.config.decoder
    sections = [len(range(axis, sizes.head_dim // 2, 3)) for axis in range(3)]
    config = Qwen3VLTextConfig(
        vocab_size=2,
        hidden_size=sizes.width,
        intermediate_size=sizes.hidden,
        num_hidden_layers=sizes.layers,
        num_attention_heads=sizes.heads,
        num_key_value_heads=sizes.key_heads,
        head_dim=sizes.head_dim,
        rope_parameters={"rope_type": "default", "rope_theta": sizes.theta, "mrope_section": sections},
    )
    weights = {"embed_tokens.weight": torch.zeros(2, sizes.width), "norm.weight": model.decoder_norm.weight}
    for number, block in enumerate(model.decoder):
        q, k, v = block.qkv.weight.split([heads * sizes.head_dim for heads in block.heads])
        gate, up = block.gate_up.weight.chunk(2)
        named = {
            "self_attn.q_proj": q,
            "self_attn.k_proj": k,
            "self_attn.v_proj": v,
            "self_attn.o_proj": block.out.weight,
            "self_attn.q_norm": block.q_norm.weight,
            "self_attn.k_norm": block.k_norm.weight,
            "mlp.gate_proj": gate,
            "mlp.up_proj": up,
            "mlp.down_proj": block.down.weight,
            "input_layernorm": block.attention_norm.weight,
            "post_attention_layernorm": block.mlp_norm.weight,
        }
        weights |= {f"layers.{number}.{name}.weight": weight for name, weight in named.items()}
    peer = Qwen3VLTextModel(config).eval()
    peer.load_state_dict(weights)
    return peer
