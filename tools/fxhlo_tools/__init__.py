"""The `fxhlo` command. Nothing here imports torch or jax at the top of a module that `--help` needs."""
