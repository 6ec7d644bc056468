"""Reads finished modules for people: which ops they hold, where each came from, and how two differ."""
