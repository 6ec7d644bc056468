"""Branches, loops, Python numbers and assertions."""
