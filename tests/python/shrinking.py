"""Makes a tiny config for any of transformers' model types."""

import contextlib
import copy

import torch
import transformers

MOST_ELEMENTS = 3_000_000

#: Configs name the same size in many ways. Each gets the value if it has a number there.
SIZES = {
    128: "vocab_size vocab_size_per_layer_input max_position_embeddings n_positions max_seq_len "
    "decoder_vocab_size unpadded_vocab_size padded_vocab_size shape_vocab_size",
    64: "hidden_size d_model n_embd embed_dim emb_dim embedding_size word_embed_proj_dim "
    "embedding_dim attention_hidden_size lru_width d_ssm mamba_d_ssm out_hidden_size "
    "projection_dim vision_output_dim projector_input_dim projector_output_dim text_hidden_size "
    "projector_hidden_size output_proj_dims projection_intermediate_size "
    "alignment_intermediate_size",
    32: "intermediate_size moe_intermediate_size shared_expert_intermediate_size ffn_dim d_ff dff "
    "n_inner ffn_hidden_size decoder_ffn_dim encoder_ffn_dim shared_intermediate_size d_inner "
    "expert_ffn_hidden_size intermediate_size_mlp dense_intermediate_size dim_ff "
    "moe_shared_expert_intermediate_size expert_intermediate_size mlp_dim",
    16: "head_dim d_head dim_head kv_channels global_head_dim kv_lora_rank q_lora_rank v_head_dim "
    "linear_key_head_dim linear_value_head_dim linear_head_dim index_head_dim swa_head_dim "
    "hidden_size_per_layer_input o_lora_rank",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim state_size ssm_state_size mamba_d_state "
    "chunk_size mamba_chunk_size",
    4: "num_attention_heads num_key_value_heads n_head n_heads num_heads decoder_attention_heads "
    "encoder_attention_heads attention_heads num_experts num_local_experts n_routed_experts "
    "moe_num_experts linear_num_key_heads linear_num_value_heads linear_num_heads index_n_heads "
    "num_global_key_value_heads mamba_n_heads mamba_num_heads",
    2: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth "
    "num_experts_per_token num_experts_per_tok moe_topk moe_k top_k_experts",
    1: "num_expert_group n_shared_experts index_kv_heads n_group topk_group n_groups "
    "mamba_n_groups first_k_dense_replace num_dense_layers zero_expert_num",
    0: "num_kv_shared_layers",
}
VALUES = {name: value for value, names in SIZES.items() for name in names.split()}

#: In a variant, it also sets the sizes that a config leaves at None.
UNSET_TOO = "unset too"

ONE_HEAD = {"num_attention_heads": 1, "num_key_value_heads": 1}

#: Sizes that depend on each other differ between families, so these are tried in turn.
VARIANTS = [
    {},
    {"head_dim": 8},
    {"mamba_d_head": 32, "mamba_head_dim": 32, "head_dim": 32, "mamba_d_ssm": 128},
    {"head_dim": 16, "qk_head_dim": 16, UNSET_TOO: True},
    {"head_dim": 8, "qk_head_dim": 16, "num_experts_per_tok": 1},
    {"num_key_value_heads": 2},
    dict.fromkeys(["num_hidden_layers", "num_layers", "n_layer"]),
    # Positions in three dimensions divide a head of the published size between them.
    ONE_HEAD | {"head_dim": 64},
    ONE_HEAD | dict.fromkeys([*SIZES[64].split(), "head_dim"], 128),
]


def shrunk(values, sizes):
    """A config's dictionary with these sizes. Lists by layer keep their first and last kinds."""
    layers = values.get("num_hidden_layers")
    result = {}
    for name, value in values.items():
        if isinstance(value, dict):
            value = shrunk(value, sizes)
        elif type(value) is int and sizes.get(name) is not None:
            value = sizes[name]
        elif value is None and UNSET_TOO in sizes:
            value = sizes.get(name)
        elif type(value) is int and str(name).endswith(("token_id", "token_index")):
            value = min(value, 2)
        elif isinstance(value, list) and len(value) == layers and sizes["num_hidden_layers"]:
            value = [value[0], next((v for v in value if v != value[0]), value[0])]
            value = [sizes.get(name) or v for v in value]
        result[name] = value
    return result


def shrunk_configs(kind, auto):
    """Those from which this Auto class builds a small model. It may still fail to run."""
    for variant in VARIANTS:
        size = None
        with contextlib.suppress(Exception):
            default = transformers.AutoConfig.for_model(kind)
            config = type(default).from_dict(shrunk(default.to_dict(), VALUES | variant))
            with torch.device("meta"):
                empty = auto.from_config(copy.deepcopy(config))
            size = sum(t.numel() for t in (*empty.parameters(), *empty.buffers()))
        if size and size <= MOST_ELEMENTS:
            yield config
