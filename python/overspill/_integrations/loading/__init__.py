"""Opens transformers' models without reading their weights."""
