"""Tensor-parallel decoding of a Hugging Face model, and its timing."""
