"""A checkpoint's files, configuration, tokenizer and processor: all that can be had without building the model."""
