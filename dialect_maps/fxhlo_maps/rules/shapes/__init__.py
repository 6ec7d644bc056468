"""Ops that make tensors, and that move elements to places that shapes alone give."""
