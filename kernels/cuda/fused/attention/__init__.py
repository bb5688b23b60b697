"""Attention: blocks of queries around cuBLAS, or one direct kernel for a single query."""
