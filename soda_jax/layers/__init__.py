"""Flax NNX layers, shared by the text encoder, the tokenizers and the backbones."""
