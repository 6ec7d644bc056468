"""The stages, in order: from a captured program to one that runs."""

from dataclasses import replace

from fxhlo import backends, passes
from fxhlo.capture import Captured
from fxhlo.capture.tied_weights import merge_tied_weights
from fxhlo.lowering import lower
from fxhlo.options import Options
from fxhlo.options.lowerings import Lowerings
from fxhlo.runtime import Runtime
from fxhlo.transforms import finishing
from fxhlo.transforms.checks import with_checks
from fxhlo.transforms.narrowing import narrowed


def import_captured(captured: Captured, options: Options) -> Runtime:
    backend = backends.chosen_by(options)
    lowerings = Lowerings(options, captured.facts)

    captured = merge_tied_weights(captured)
    prepared = passes.prepare_program(captured, lowerings)
    lowered = lower(captured, prepared, lowerings)
    if options.bundle.narrow:
        lowered = narrowed(lowered, is_checked=options.checks is not False)
    lowered = with_checks(lowered, in_signature=bool(options.checks) or captured.is_partial)
    lowered = finishing.folded(lowered, into_weights=options.weights == "constants")
    lowered = finishing.legalized(finishing.without_unread_weights(lowered))
    return Runtime(replace(lowered, traced=(captured, options)), backend)
