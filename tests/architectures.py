"""Builds any transformers architecture tiny, by shrinking its default config."""

import torch
import transformers
from transformers.models.auto import modeling_auto

CAUSAL = {
    name if isinstance(name, str) else name[0]: kind
    for kind, name in reversed(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items())
}
"""Each causal language model's class, with a type of model that has it."""
VOCABULARY, EXPERTS = 208, 6
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input encoder_hash_byte_group_vocab "
    "unpadded_vocab_size ngram_vocab_size_base",
    64: "hidden_size d_model n_embd dim emb_dim embedding_size embed_dim word_embed_proj_dim "
    "attention_hidden_size lru_width hidden_dim embedding_dim d_embed input_embedding_size "
    "output_embedding_size projection_dim out_hidden_size mamba_d_ssm",
    96: "intermediate_size ffn_dim n_inner d_ff dff d_inner decoder_ffn_dim encoder_ffn_dim "
    "ffn_hidden_size intermediate_size_mlp shared_intermediate_size feed_forward_size "
    "shared_expert_intermediate_size moe_shared_expert_intermediate_size dim_ff mlp_dim "
    "dense_intermediate_size prefix_dense_intermediate_size",
    32: "moe_intermediate_size expert_ffn_hidden_size expert_intermediate_size q_lora_rank "
    "kv_lora_rank o_lora_rank mamba_chunk_size chunk_size router_hidden_size",
    16: "head_dim d_kv kv_channels v_head_dim qk_nope_head_dim qk_rope_head_dim dim_head "
    "linear_key_head_dim linear_value_head_dim linear_head_dim hidden_size_per_layer_input "
    "global_head_dim swa_head_dim swa_v_head_dim index_head_dim attention_head_size d_head "
    "mamba_d_state state_size ssm_state_size mamba_head_dim mamba_headdim",
    8: "rotary_dim",
    EXPERTS: "num_experts num_local_experts n_routed_experts moe_num_experts",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads kv_n_heads "
    "encoder_attention_heads num_key_value_heads num_kv_heads linear_num_key_heads "
    "linear_num_value_heads linear_num_heads num_decoder_attention_heads index_n_heads "
    "num_encoder_attention_heads swa_num_attention_heads swa_num_key_value_heads "
    "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_blocks "
    "num_decoder_layers num_encoder_layers depth",
    2: "num_experts_per_tok moe_topk moe_k moe_top_k top_k_experts o_groups zero_expert_num "
    "num_experts_per_token",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
    0: "num_kv_shared_layers",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_HEADS, _SIX = {"head_dim": 16}, {"n_routed_experts": EXPERTS, "num_experts_per_tok": 2}
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
_ZAMBA = {"attention_hidden_size": 128, "attention_head_dim": 32}
_OWN = {
    "BailingHybridConfig": {"num_expert_group": 1},
    "BltLocalDecoderConfig": {"hidden_size_global": 64},
    "BltLocalEncoderConfig": {"hidden_size_global": 64},
    "CohereCompassTextConfig": {"rope_parameters": {"full_attention": _ROPE}},
    "DbrxConfig": {"attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "DeepseekV2Config": _SIX,
    "Dots1Config": _SIX | {"n_shared_experts": 1},
    "Dots3NoteTextConfig": {"shared_experts_intermediate_size": 32, "head_dim": 32}
    | {"per_layer_config": {}},
    "FalconH1Config": {"mamba_n_heads": 4},
    "HunYuanDenseV1Config": _HEADS,
    "HunYuanMoEV1Config": _HEADS,
    "Kolibri1_1Config": {
        "index_num_heads": 1,
        "index_layers": [1],
        "layer_types": ["sliding_attention", "indexed_attention"] * 2,
        "mlp_only_intermediate_size": 96,
    },
    "Lfm2MoeConfig": {"layer_types": ["conv", "full_attention"] * 2},
    "Mamba2Config": {"num_heads": 8},
    "MiMoV2FlashConfig": {"num_key_value_heads": 2},
    "MinistralConfig": _HEADS,
    "MusicgenDecoderConfig": {"num_codebooks": 1},
    "MusicgenMelodyDecoderConfig": {"num_codebooks": 1},
    "NemotronConfig": {"num_key_value_heads": 4},
    "Qwen4ExpTextConfig": {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 16}
    | {"indexer_budget": 8, "indexer_compress_ratio": 2},
    "ReformerConfig": {"is_decoder": True, "axial_pos_embds": False, "attn_layers": ["local"] * 4},
    "XmodConfig": {"default_language": "en_XX"},
    "Zamba2Config": _ZAMBA | {"layers_block_type": ["mamba", "hybrid"] * 2},
    "ZambaConfig": _ZAMBA | {"layers_block_type": ["mamba", "hybrid"] * 2},
    "ZayaConfig": {"num_experts_per_tok": 1},
}
"""What a type of config needs besides."""


def _shrunk(config):
    """Sizes that the default leaves out are worked out anew from the others."""
    given, layers = {}, getattr(config, "num_hidden_layers", None)
    for name, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            given[name] = _shrunk(value).to_dict()
        elif name in _SMALL and type(value) is int and value > 0:
            given[name] = _SMALL[name]
        elif name.endswith(("token_id", "token_index")) and type(value) is int:
            given[name] = value if value < 3 else 190 + value % 17
        elif isinstance(value, list | tuple) and len(value) == layers and layers > 4:
            kinds = [each for index, each in enumerate(value) if each not in value[:index]]
            given[name] = (kinds + kinds[-1:] * 4)[:4]
    return type(config)(**given | _OWN.get(type(config).__name__, {}))


def build(name):
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    config = _shrunk(kind.config_class())
    with torch.device("meta"):
        assert kind(config).num_parameters() < 1e8
    model = kind(config).eval()
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear) and not layer.weight.any():  # It would hide a fault.
            torch.nn.init.normal_(layer.weight, std=0.02)
    return model


def logits(model):
    with torch.no_grad():
        ids = torch.arange(3, 90, 7)[None]
        options = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
        return model(input_ids=ids, use_cache=False, **options).logits.float()


_OTHERS = (
    "Bart Gemma3 Idefics3 Inkling InternVL Llama4 Llava Mistral3 Mllama PaliGemma Qwen3VL "
    "Qwen3VLMoe T5 UnlimitedOcr"
)
OTHERS = [f"{name}ForConditionalGeneration" for name in _OTHERS.split()] + ["NomicBertForMaskedLM"]
"""Vision-language models, encoder-decoders and an encoder."""
NOT_BUILT = {
    "Gemma3nForConditionalGeneration": "requires the timm library",
    "Gemma4AssistantForCausalLM": "hidden_size_per_layer_input must be 0",
    "Gemma4UnifiedAssistantForCausalLM": "shared_kv_states cannot be None",
}
