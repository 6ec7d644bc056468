"""A slice of the sweep, and inputs for a type of each kind."""

import pytest

pytest.importorskip("transformers")

from model_types import page
from model_types.trial import DYNAMIC, EAGER, STATIC, Outcome, Status, try_type
from support import compiling_quickly

TEXT = "input_ids attention_mask"
INPUTS = {
    "qwen2_5_vl": f"{TEXT} pixel_values pixel_values_videos image_grid_thw video_grid_thw mm_token_type_ids",
    "llava_next": f"{TEXT} pixel_values image_sizes",
    "idefics3": f"{TEXT} pixel_values pixel_attention_mask",
    "siglip2": f"{TEXT} pixel_values pixel_attention_mask spatial_shapes",
    "kosmos-2": f"{TEXT} pixel_values image_embeds_position_mask",
    "voxtral": f"{TEXT} input_features",
    "layoutlm": f"{TEXT} bbox",
    "longformer": f"{TEXT} global_attention_mask",
    "videomae": "pixel_values",
    "informer": "past_values past_time_features past_observed_mask future_values future_time_features",
}


@pytest.mark.parametrize("name", INPUTS)
def test_a_type_gets_all_its_inputs(name, tmp_path):
    outcome = try_type(EAGER, name, tmp_path)
    assert outcome.status == Status.PASS and {*outcome.detail.split()} == {*INPUTS[name].split()}


@pytest.mark.parametrize(
    ("name", "mode"),
    [("qwen2_audio", STATIC), ("siglip2_vision_model", STATIC), ("gptj", DYNAMIC)]
    + [pytest.param(name, STATIC, marks=pytest.mark.slow) for name in ("longformer", "qwen2_5_vl", "gemma3")]
    + [pytest.param("qwen3_5", DYNAMIC, marks=pytest.mark.slow)],
)
def test_a_saved_type_passes(name, mode, tmp_path):
    with compiling_quickly():
        outcomes = [try_type(each, name, tmp_path) for each in (EAGER, mode)]
    assert [outcome.status for outcome in outcomes] == [Status.PASS] * 2, outcomes


def test_the_page_counts_what_was_not_checked():
    results = {(EAGER, name): Outcome(Status.PASS) for name in "abc"}
    results[EAGER, "d"] = Outcome(Status.LEFT_OUT, "D requires the natten library")
    results |= {(STATIC, "a"): Outcome(Status.PASS), (STATIC, "b"): Outcome(Status.WRONG)}
    text = page.with_results(
        "<!-- From here, `python -m tests.model_types --accept`\n<!-- To here -->", "abcd", results
    )
    assert "| static | 2 | 1 | 50.0% | 0 | 0 | 0 | 1 | 1 |" in text
    assert "static, wrong: `b`" in text and "needs `natten`, which is not installed: `d`" in text
