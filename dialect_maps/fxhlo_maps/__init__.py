"""What one PyTorch op means in StableHLO: the builder, the rules and the decompositions."""
