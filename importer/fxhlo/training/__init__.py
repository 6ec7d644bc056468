"""Captures a backward pass, and an optimiser's update, in one graph with the forward pass."""
