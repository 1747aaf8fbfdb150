"""A tiny model of every family of causal language models that transformers has."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.configuration_auto import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

#: Their stock forward gives no loss for text alone, or they need a library that is not installed.
LEFT_OUT = {"gemma4_assistant", "gemma4_unified_assistant", "git", "musicgen", "musicgen_melody", "gemma3n"}
KINDS = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() - LEFT_OUT)
VOCAB, LAYERS = 96, 4
#: Each value goes to those of the names that a config has.
SMALL = {
    VOCAB: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    32: "hidden_size d_model n_embd embedding_size word_embed_proj_dim emb_dim attention_hidden_size lru_width "
    "input_embedding_size output_embedding_size mamba_d_ssm embedding_dim "
    "adapter_in_dim adapter_input_size adapter_out_dim adapter_output_size",
    48: "intermediate_size ffn_dim d_ff dff n_inner decoder_ffn_dim encoder_ffn_dim ffn_hidden_size d_inner "
    "intermediate_size_mlp dense_intermediate_size prefix_dense_intermediate_size",
    16: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size kv_lora_rank q_lora_rank o_lora_rank",
    LAYERS: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_attention_heads n_head "
    "n_heads num_heads decoder_attention_heads encoder_attention_heads num_experts num_local_experts n_routed_experts "
    "moe_num_experts qk_rope_head_dim qk_nope_head_dim rotary_dim laurel_rank linear_num_value_heads "
    "linear_num_heads mamba_num_heads",
    8: "head_dim d_head kv_channels global_head_dim hidden_size_per_layer_input linear_key_head_dim "
    "linear_value_head_dim qk_head_dim v_head_dim linear_head_dim mamba_head_dim ssm_state_size chunk_size",
    2: "num_key_value_heads num_experts_per_tok moe_k moe_topk top_k_experts linear_num_key_heads zero_expert_num",
    1: "n_group n_groups topk_group first_k_dense_replace bos_token_id",
    5: "sliding_window attention_chunk_size",
    0: "pad_token_id eos_token_id num_kv_shared_layers",
    128: "max_position_embeddings n_positions",
}
SIZES = {name: value for value, names in SMALL.items() for name in names.split()}
SIZES |= {"is_decoder": True, "output_router_logits": True, "is_encoder_decoder": False}
#: What the rules above cannot give.
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": "auto", "mamba_d_state": 8, "mamba_chunk_size": 8}
OWN = {
    "bamba": _MAMBA,
    "falcon_h1": _MAMBA,
    "granitemoehybrid": _MAMBA,
    "mamba2": {"num_heads": 8, "state_size": 8},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "kimi_linear": {"num_experts_per_token": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "bailing_hybrid": {
        "num_expert_group": 1,
        "num_experts_per_token": 2,
    },
    "blt": {"encoder_hash_byte_group_vocab": 50, "patch_in_forward": False},
    "blt_local_encoder": {"hidden_size_global": 32},
    "blt_local_decoder": {"hidden_size_global": 32},
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
        }
    },
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 32},
    },
    "dots3_note_text": {
        "per_layer_config": {},
        "head_dim": 8,
        "shared_experts_intermediate_size": 16,
        "index_n_heads": 2,
    },
    "kolibri1_1": {
        "head_dim": 32,
        "index_num_heads": 1,
        "index_layers": [1],
        "kv_source_layers": [0, 1, 2, 3],
    },
    "qwen4_exp_text": {f"indexer_{name}": 8 for name in ("head_dim", "budget")}
    | {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_compress_ratio": 2},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * LAYERS},
    "zamba": {"tie_word_embeddings": False, "attention_hidden_size": 64},
    "zamba2": {"attention_hidden_size": 64, "mamba_headdim": 8, "hybrid_layer_ids": [1]},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}


def shrunk(config):
    """Settings for a small config of the same kind, with no dropout and with scales and caps that show."""
    own, layers, settings = config.to_dict(), getattr(config, "num_hidden_layers", None), {}
    for name, value in own.items():
        if name in config.sub_configs and value:
            settings[name] = shrunk(getattr(config, name)) | {"model_type": value.get("model_type")}
        elif name in SIZES and (
            value is not None or name in ("pad_token_id", "num_key_value_heads", "head_dim")
        ):
            settings[name] = (
                [SIZES[name]] * LAYERS if isinstance(value, list) and "size" in name else SIZES[name]
            )
        elif isinstance(value, list) and len(value) == layers and not name.endswith("_id"):
            other = next((kind for kind in value if kind != value[0]), value[0])
            settings[name] = [value[0], other, value[0], value[-1]]
        elif isinstance(value, float) and ("drop" in name or "jitter" in name):
            settings[name] = 0.0
        elif value and "softcap" in name.replace("_", ""):
            settings[name] = 2.0
    if "kv_lora_rank" in own:
        settings |= {"num_key_value_heads": 4, "v_head_dim": 6} | (
            {"head_dim": 4} if "head_dim" in own else {}
        )
    return settings | OWN.get(config.model_type, {})


def config_of(kind):
    return AutoConfig.for_model(kind, **shrunk(CONFIG_MAPPING[kind]()))


def build(kind):
    config = config_of(kind)
    with torch.device("meta"):
        size = sum(p.numel() for p in AutoModelForCausalLM.from_config(config).parameters())
    assert size < 3e7, f"{kind} still has {size:,} parameters; add its sizes to this file"
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=torch.float32).train()
    with torch.no_grad():  # zero biases and unit norms would hide mistakes
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model
