"""On a GPU: mixtures of experts, alone and in the engine."""

import pytest

from tests.gpu import experts_checks as checks
from tests.gpu.checks import GPU, the_engine_generates_the_references_tokens
from tests.support.experts import STYLES

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("style", STYLES)
def test_each_way_of_choosing_equals_the_reference(style):
    checks.equals_reference(GPU, "bfloat16", style, "float")


@pytest.mark.parametrize("format", ["int8", "q4_k", "q5_0", "act-order", "fp8-blocks"])
def test_each_format_equals_the_reference(format):
    checks.equals_reference(GPU, "bfloat16", "gpt-oss", format, 512, 256)


def test_a_layer_of_real_size_equals_the_reference():
    checks.equals_reference(GPU, "bfloat16", "qwen", "float", 2048, 768, count=128, chosen=8)
    checks.equals_reference(GPU, "float16", "deepseek", "float", 256, 128, count=256, chosen=8, groups=8, kept_groups=4)


def test_a_row_has_the_same_bits_in_any_batch():
    checks.a_row_has_the_same_bits_in_any_batch(GPU, "bfloat16", "float")


@pytest.mark.parametrize("rows", [1, 200])
def test_a_graph_follows_new_choices(rows):
    checks.a_graph_follows_new_choices(GPU, "bfloat16", rows)


def test_a_layer_that_fails_its_check_gives_way():
    checks.a_layer_that_fails_its_check_gives_way(GPU)


def test_engine_generates_the_references_tokens():
    the_engine_generates_the_references_tokens(GPU, "gpt_oss", None)
