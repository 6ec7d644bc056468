"""Every module of the corpus in every mode, and a slice of them for each change."""

import pytest

import corpus.styles  # noqa: F401
from corpus.cases import CASES
from corpus.trial import MODES, trial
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
# Those whose first module does not hold for every call, in each mode.
RETRACED = {
    "static": """AdaptiveSoftmax CoxLikelihood DispatchedExperts ExpertCapacity LastSteps Periods SortedEncoder
        SuppressionByHand Viterbi""",
    "dynamic": """AdaptiveSoftmax AttentionByLengths CapsuleRouting CenterLoss ConnectionistLoss CoordinateChannels
        CoxLikelihood DispatchedExperts ExpertCapacity GreedyDecoder HardTriplet LastSteps LengthRegulator
        LoggedActivations MultiSimilarity NeuralTuringHead NtXent NumpySortedEncoder Periods
        PermutationInvariant Procrustes RadianceField SortedEncoder SuppressionByHand TopKPooling Viterbi
        WhiteningTransfer""",
    "gradients": """AdaptiveSoftmax CoxLikelihood DispatchedExperts""",
}


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        pytest.param(name, mode, marks=[] if (name, mode) in SLICE else pytest.mark.slow)
        for name in CASES
        for mode in MODES
    ],
)
def test_module(name, mode):
    with compiling_quickly():
        assert trial(CASES[name], mode) != "retraced" or name in RETRACED[mode].split()
