"""Check a pointwise op at every bit pattern of its input."""
