"""From a source to a model: files, configs, tokenizers, weights, adapters and quantization."""
