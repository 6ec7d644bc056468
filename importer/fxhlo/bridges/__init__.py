"""Programs inside other systems: JAX, a mesh of devices, `torch.compile` and torch-mlir."""
