"""Compares a module with eager PyTorch, and says where they part. See docs/checking.md."""
