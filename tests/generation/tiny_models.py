"""Tiny random language models, exported by ONNX Runtime GenAI's builder and by Optimum with their defaults."""

import runpy
import sys
from unittest import mock

import torch
import transformers

from tests.generation.byte_tokenizer import END, PAD, START, VOCABULARY_SIZE, write_tokenizer

_TOKENS = {"vocab_size": VOCABULARY_SIZE, "pad_token_id": PAD, "bos_token_id": START, "eos_token_id": END}
_DECODER = {
    **_TOKENS,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "initializer_range": 0.15,  # With the usual 0.02, what a token attends to would hardly change its logits.
}
_GEMMA = {**_DECODER, "head_dim": 32, "sliding_window": 16, "query_pre_attn_scalar": 32}
_LONG_ROPE = {"type": "longrope", "short_factor": [1.0] * 16, "long_factor": [1.0 + n / 2 for n in range(16)]}
_MULTIMODAL_ROPE = {"partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2], "mrope_interleaved": True}
_HYBRID = {
    **_DECODER,
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, **_MULTIMODAL_ROPE},
}
_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 128}
_SEQUENCES = {**_TOKENS, "d_model": 32, "decoder_start_token_id": PAD}

#: The name of a configuration class without "Config", and its arguments.
CONFIGURATIONS = {
    "llama": ("Llama", _DECODER),
    "llama-tied": ("Llama", {**_DECODER, "tie_word_embeddings": True}),
    "qwen2": ("Qwen2", _DECODER),
    "qwen3": ("Qwen3", {**_DECODER, "head_dim": 32}),
    "phi3": ("Phi3", {**_DECODER, "original_max_position_embeddings": 1024}),
    "phi3-long": ("Phi3", {**_DECODER, "original_max_position_embeddings": 48, "rope_scaling": _LONG_ROPE}),
    "mistral": ("Mistral", _DECODER),
    "gemma2": ("Gemma2", _GEMMA),
    "gemma3": ("Gemma3Text", {**_GEMMA, "layer_types": ["sliding_attention", "full_attention"]}),
    "lfm2": ("Lfm2", {**_DECODER, "layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}),
    "qwen3.5": ("Qwen3_5", {"text_config": _HYBRID, "vision_config": _VISION}),
    "gpt2": ("GPT2", {**_TOKENS, "n_embd": 32, "n_layer": 2, "n_head": 2, "initializer_range": 0.3}),
    "t5": ("T5", {**_SEQUENCES, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 2, "initializer_factor": 2.0}),
    "bart": (
        "Bart",
        {**_SEQUENCES, "init_std": 0.3}
        | {f"{side}_{key}": 2 for side in ("encoder", "decoder") for key in ("layers", "attention_heads")}
        | {"encoder_ffn_dim": 64, "decoder_ffn_dim": 64},
    ),
}


def save_pretrained(name, folder):
    kind, arguments = CONFIGURATIONS[name]
    config = getattr(transformers, f"{kind}Config")(**arguments)
    auto = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    if "vision_config" in arguments:
        auto = transformers.AutoModelForImageTextToText
    torch.manual_seed(0)
    model = auto.from_config(config).eval()
    model.save_pretrained(folder)
    write_tokenizer(folder)
    return model


def _with_flat_rope(*arguments, read=transformers.AutoConfig.from_pretrained, **options):
    """The builder reads Gemma 3's rotary settings only in the form that transformers 4 gave them."""
    config = read(*arguments, **options)
    if "sliding_attention" in (rope := getattr(config, "rope_parameters", ())):
        config.rope_local_base_freq = rope["sliding_attention"]["rope_theta"]
        config.rope_parameters = rope | rope["full_attention"]
    return config


def build_with_genai(pretrained, folder, precision):
    arguments = ["-i", pretrained, "-o", folder, "-p", precision, "-e", "cpu", "-c", pretrained / "cache"]
    with (
        mock.patch.object(sys, "argv", ["builder", *map(str, arguments), "--extra_options", "hf_token=false"]),
        mock.patch.object(transformers.AutoConfig, "from_pretrained", _with_flat_rope),
    ):
        runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")
