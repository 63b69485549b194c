"""The tokenizers and the caption scores."""
