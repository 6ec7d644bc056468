"""Numerical algorithms over `Value`s, for the rules to call. They know nothing of ATen."""
