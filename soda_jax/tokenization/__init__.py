"""Vectors to semantic IDs: the `Tokenizer` protocol and its implementations."""
