"""A sample of the survey of model types: one of each kind that the package treats differently."""

import pytest

from tests import model_survey

SAMPLE = {
    "native": ["bert", "t5", "qwen3_5", "encoder-decoder"],
    "gathered": [
        "albert",
        "deepseek_v3",
        "nllb-moe",
        "llama4_text",
        "convbert",
        "nemotron_h",
        "rwkv",
    ],
    "masked": ["umt5"],
    "whole": ["gemma3n_text", "inkling2_text"],
    "refused": ["glm_moe_dsa", "inkling_text", "fnet"],
}


@pytest.mark.parametrize(
    ("model_type", "route"), [(name, route) for route, names in SAMPLE.items() for name in names]
)
def test_a_saved_checkpoint_gives_the_charts_of_the_definition(model_type, route):
    verdict = model_survey.examine(model_type)
    assert verdict.outcome == route, verdict.reason
