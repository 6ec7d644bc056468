"""Every module of the corpus in every mode, and a slice of them for each change."""

import itertools

import pytest

import corpus.styles  # noqa: F401
from corpus.cases import CASES
from corpus.trial import MODES, trial, verdict
from support import compiling_quickly

SLICE = {
    ("GanTarget", "static"),
    ("Ssim", "static"),
    ("MixedUp", "dynamic"),
    ("NtXent", "gradients"),
    ("SpectralMask", "gradients"),
    ("ConnectionistLoss", "gradients"),
    ("SegmentMemory", "gradients"),
}
SLICE_OF_VERDICTS = {("AdaptiveSoftmax", "gradients"), ("Prototypes", "gradients")}
# Those whose first module does not hold for every call, in each mode.
RETRACED = {
    "static": """AdaptiveSoftmax CoxLikelihood DispatchedExperts ExpertCapacity LastSteps Periods SortedEncoder
        SuppressionByHand Viterbi""",
    "dynamic": """AdaptiveSoftmax AttentionByLengths CapsuleRouting CenterLoss ConnectionistLoss CoordinateChannels
        CoxLikelihood DispatchedExperts ExpertCapacity FixedPoint GreedyDecoder HardTriplet LastSteps LengthRegulator
        LoggedActivations MultiSimilarity NeuralTuringHead NtXent NumpySortedEncoder Periods
        PermutationInvariant Procrustes RadianceField SortedEncoder SuppressionByHand TopKPooling Viterbi
        WhiteningTransfer""",
    "gradients": """AdaptiveSoftmax CoxLikelihood DispatchedExperts""",
}


def every_trial(quick):
    trials = itertools.product(CASES, MODES)
    marked = [pytest.param(*each, marks=[] if each in quick else pytest.mark.slow) for each in trials]
    return pytest.mark.parametrize(("name", "mode"), marked)


@every_trial(SLICE)
def test_module(name, mode):
    with compiling_quickly():
        assert trial(CASES[name], mode) != "retraced" or name in RETRACED[mode].split()


@every_trial(SLICE_OF_VERDICTS)
def test_check_finds_no_fault(name, mode):
    with compiling_quickly():
        report = verdict(CASES[name], mode)
    assert report.ok and report.is_complete, report
