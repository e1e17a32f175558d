"""Text generation: model folders, tokenizers, the KV cache and sampling."""
