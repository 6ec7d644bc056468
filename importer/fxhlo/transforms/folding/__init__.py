"""Leaves nothing for a consumer to fold: what follows from constants becomes one, if it stays small."""

from fxhlo.transforms.folding.folder import fold

__all__ = ["fold"]
