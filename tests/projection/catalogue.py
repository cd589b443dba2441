"""A tiny random model of any text model type of the installed transformers."""

import dataclasses
import itertools

import torch
import transformers
from transformers.models.auto import modeling_auto

from tests.projection import tiny

MODEL_TYPES = sorted(
    {
        *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES,
    }
)
UNBUILT = {
    "gemma4_assistant": "no valid tiny configuration was found",
    "nemo_speechlm": "no valid tiny configuration was found",
    "mra": "its attention needs a CUDA kernel",
}
DEPTH = 4
_MOST_PARAMETERS = 30_000_000

# Each row is a value and the settings that take it, in whichever configurations have them.
_ROWS = [
    (tiny.VOCABULARY, "vocab_size vocab_size_per_layer_input unpadded_vocab_size"),
    (tiny.VOCABULARY, "src_vocab_size tgt_vocab_size decoder_vocab_size entity_vocab_size"),
    (tiny.VOCABULARY, "ngram_vocab_size_base encoder_hash_byte_group_vocab"),
    (tiny.VOCABULARY, "shape_vocab_size pronunciation_vocab_size"),
    (0, "pad_token_id pad_index blank_token_id"),
    (3, "bos_token_id cls_token_id decoder_start_token_id"),
    (4, "eos_token_id sep_token_id"),
    (128, "max_position_embeddings n_positions max_seq_len original_max_position_embeddings"),
    # Depth and width
    (DEPTH, "num_hidden_layers num_layers n_layer n_layers encoder_layers num_encoder_layers"),
    (1, "decoder_layers num_decoder_layers depth"),
    (32, "hidden_size d_model n_embd dim emb_dim embedding_size embedding_dim word_embed_proj_dim"),
    (32, "out_hidden_size cross_attention_hidden_size pooler_hidden_size hidden_size_global"),
    (32, "lru_width ple_embed_dim"),
    (64, "intermediate_size d_ff d_inner dff dim_ff ffn_dim ffn_hidden_size hidden_dim"),
    (64, "encoder_ffn_dim decoder_ffn_dim intermediate_size_mlp dense_intermediate_size"),
    (64, "first_dense_intermediate_size mlp_only_intermediate_size feed_forward_size mlp_dim"),
    (8, "hidden_size_per_layer_input laurel_rank hc_lowrank adapter_rank block_multiple_of"),
    # Attention
    (4, "num_attention_heads n_head n_heads num_heads attention_heads swa_num_attention_heads"),
    (4, "encoder_attention_heads decoder_attention_heads"),
    (4, "num_encoder_attention_heads num_decoder_attention_heads"),
    (2, "num_key_value_heads swa_num_key_value_heads"),
    (8, "head_dim d_kv d_head dim_head kv_channels swa_head_dim attention_head_size"),
    (8, "qk_nope_head_dim qk_rope_head_dim v_head_dim query_pre_attn_scalar"),
    (16, "kv_lora_rank q_lora_rank o_lora_rank"),
    (4, "rotary_dim"),
    (8, "relative_attention_num_buckets"),
    (12, "relative_attention_max_distance"),
    # Windows and selections, all shorter than the longest sentence
    (True, "use_sliding_window"),
    (2, "max_window_layers"),
    (6, "sliding_window sliding_window_size window_size attention_window_size local_attention"),
    (6, "attention_window attention_chunk_size local_radius local_attention_window_len"),
    (8, "index_topk indexer_budget keep_window_size"),
    (2, "index_block_size index_topk_blocks index_num_local_tokens index_num_sink_tokens"),
    (2, "n_layers_per_attn_res_block"),
    (16, "index_head_dim indexer_head_dim"),
    (24, "index_n_heads index_num_heads indexer_n_heads"),  # with few, scores would tie at 0
    # Experts
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num"),
    (2, "num_experts_per_tok num_experts_per_token moe_k moe_topk top_k_experts"),
    (1, "n_group topk_group num_expert_group first_k_dense_replace n_shared_experts"),
    (16, "moe_intermediate_size expert_ffn_hidden_size shared_expert_intermediate_size"),
    (16, "shared_intermediate_size shared_experts_intermediate_size"),
    (16, "moe_shared_expert_intermediate_size router_hidden_size"),
    # Recurrences
    (8, "linear_head_dim linear_key_head_dim linear_value_head_dim"),
    (2, "linear_num_key_heads"),
    (4, "linear_num_value_heads linear_num_heads"),
    (8, "mamba_n_heads mamba_num_heads mamba_d_head mamba_head_dim"),
    (8, "mamba_d_state ssm_state_size state_size mamba_chunk_size chunk_size"),
    (64, "mamba_d_ssm"),
    (1, "n_groups"),
    # Parts for images and sound
    (32, "adapter_in_dim adapter_input_size adapter_out_dim audio_hidden_size"),
    (2, "num_filters"),
]
_SIZES = {name: value for value, names in _ROWS for name in names.split()}

_LAYER_KINDS = ("layer_types", "mlp_layer_types", "layers_block_type")
_CONVOLUTIONS = {"layer_types": ["conv", "full_attention"] * 2}
_ROTARY = {"rope_type": "default", "rope_theta": 1e4}
_SMALL_SPEECH = {"speech_encoder_layers": 1, "upsample_initial_channel": 32, "unit_embed_dim": 8}
# What a type needs in order to be built, or to have all its kinds of layer.
_OVERRIDES = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": _ROTARY | {"mrope_section": [1, 1, 2]}}
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v4": {
        "head_dim": 16,
        "o_groups": 2,
        "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 4},
    },
    "dory": {"n_input_layers": 1, "n_output_layers": 1},
    "dots3_note_text": {
        "head_dim": 16,
        "per_layer_config": {},
        "layer_types": ["indexed_attention", "sliding_attention"] * 2,
    },
    "emu3": {"vocabulary_map": {}},
    "emu3_vqgan": {"base_channels": 32, "channel_multiplier": [1], "codebook_size": 8},
    "esmc": {"num_key_value_heads": 4},
    "funnel": {"block_sizes": [2, 2], "architectures": ["FunnelModel"]},
    "gemma3n_text": {"num_kv_shared_layers": 2, "intermediate_size": 64},
    "gemma4_text": {"global_head_dim": 16, "num_kv_shared_layers": 2},
    "gemma4_unified_text": {"global_head_dim": 16},
    "glm_moe_dsa": {"indexer_types": ["full", "shared"] * 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "hrm_text": {"num_hidden_layers": 1, "L_cycles": 1},
    "hy_v4": {"indexer_types": ["full", "shared"] * 2},
    "inkling2_loop_text": {"loop_layer_index_start": 2, "loop_layer_index_end": 4},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {
        "head_dim": 16,
        "index_num_heads": 2,
        "index_compression": 2,
        "index_pool_size": 8,
    },
    "lfm2": _CONVOLUTIONS,
    "lfm2_moe": _CONVOLUTIONS,
    "mamba2": {"num_heads": 8},
    "mllama_text_model": {"num_hidden_layers": DEPTH + 1, "cross_attention_layers": [2]},
    "mobilebert": {"intra_bottleneck_size": 16, "num_feedforward_networks": 2},
    "mpnet": {"relative_attention_num_buckets": 32},
    "nemotron3_5_transcribe_asr_audio": {"num_key_value_heads": 4},
    "nemotron_h": {"layers_block_type": ["mlp", "full_attention", "moe", "linear_attention"]},
    "neomme": {"head_dim": 16},
    "perceiver": {"d_latents": 32, "num_latents": 8, "num_self_attends_per_block": DEPTH},
    "qwen4_exp_text": {"indexer_kv_heads": 1, "indexer_compress_ratio": 4, "ple_layer_ids": [3]},
    "reformer": {
        "attn_layers": ["local", "lsh"] * 2,
        "axial_pos_embds_dim": [16, 16],
        "axial_pos_shape": [8, 16],
    },
    "seamless_m4t": _SMALL_SPEECH,
    "seamless_m4t_v2": _SMALL_SPEECH,
    "trocr": {"decoder_layers": DEPTH},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}
# The first of these that has a type is the class that its published checkpoints are saved from.
_TASKS = (
    transformers.AutoModelForImageTextToText,
    transformers.AutoModelForSeq2SeqLM,
    transformers.AutoModelForSpeechSeq2Seq,
    transformers.AutoModelForTextToWaveform,
    transformers.AutoModelForMaskedLM,
    transformers.AutoModelForCausalLM,
    transformers.AutoModelForTextEncoding,
)


def configuration(model_type, **overrides):
    config_class = transformers.CONFIG_MAPPING[model_type]
    return config_class(**_shrunk(config_class) | overrides)


def build(model_type, attention=None, **overrides):
    """A model with no task head, and weights that matter. ``overrides`` go to its configuration."""
    loaders = transformers.AutoModelForTextEncoding, transformers.AutoModel
    return _build(loaders, configuration(model_type, **overrides), attention)


def build_with_head(model_type, **overrides):
    """The whole model, as its checkpoints are published."""
    return _build(_TASKS, configuration(model_type, **overrides))


def _build(loaders, config, attention=None):
    loader = next(loader for loader in loaders if type(config) in loader._model_mapping)
    with torch.device("meta"):
        size = loader.from_config(config).num_parameters()
    if size > _MOST_PARAMETERS:
        raise ValueError(f"it still has {size} parameters")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = loader.from_config(config, attn_implementation=attention, dtype=torch.float32)
    fixed = {name: p.clone() for name, p in model.named_parameters() if not p.requires_grad}
    tiny.randomised(model).load_state_dict(fixed, strict=False)  # sinusoids may not be saved
    return model


def _shrunk(config_class, usual=None):
    """The settings that make a configuration, and those inside it, tiny."""
    usual = usual or config_class()
    settings = {}
    for field in dataclasses.fields(config_class):
        value = vars(usual).get(field.name)
        if isinstance(value, transformers.PreTrainedConfig):
            settings[field.name] = type(value)(**_shrunk(type(value), value))
        elif field.name in _SIZES and not isinstance(value, list | tuple):
            settings[field.name] = _SIZES[field.name]
        elif field.name in _LAYER_KINDS and len(kinds := dict.fromkeys(value or ())) > 1:
            settings[field.name] = list(itertools.islice(itertools.cycle(kinds), DEPTH))
    if "kv_lora_rank" in settings:  # latent attention has a key for each head
        settings["num_key_value_heads"] = _SIZES["num_attention_heads"]
    return settings | _OVERRIDES.get(config_class.model_type, {})
