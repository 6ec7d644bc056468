"""One module for each subcommand, named in `cli.COMMANDS`.

A module holds `SUMMARY`, `EXAMPLES`, `add_arguments(parser)` and `run(call, terminal)`, which returns the exit status.
It imports torch, jax and fxhlo inside `run` only, so that `--help` answers at once.
"""
