"""Tiny models with a vision tower, saved as their families are published."""

import json

import torch
import transformers

SIZES = {
    "vocab_size": 260,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
}
_TOWER = {"hidden_size": 16, "intermediate_size": 16}
_PATCHES = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}
_CONFIGS = {
    "qwen3_5": {
        "text_config": SIZES | {"layer_types": ["full_attention"] * 2},
        "vision_config": _TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 32},
    },
    "mistral3": {
        "text_config": SIZES | {"model_type": "mistral"},
        "vision_config": _PATCHES | {"model_type": "pixtral", "head_dim": 8},
    },
    "gemma3": {"text_config": SIZES, "vision_config": _PATCHES, "mm_tokens_per_image": 4},
}


def save_with_a_tower(kind, tokenizer_folder, folder):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **json.loads(json.dumps(_CONFIGS[kind])))
    model = transformers.AutoModelForImageTextToText.from_config(config)
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(tokenizer_folder).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"do_resize": false}')
    return model
