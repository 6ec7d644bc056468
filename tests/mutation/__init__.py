"""Plants faults in a back end, and scores how many of them `fxhlo.check` fails and locates."""
