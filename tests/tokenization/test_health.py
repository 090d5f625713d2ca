"""Tests of tokenizer health metrics and collapse detection."""

import numpy as np
import pytest

from soda_jax.errors import SodaError
from soda_jax.tokenization.health import check_not_collapsed, measure_tokenizer_health

UNIFORM_CODES = np.random.default_rng(0).integers(256, size=(10_000, 3))


def test_measure_tokenizer_health_matches_known_values():
    codes = np.array([[0, 0], [0, 1], [1, 0], [1, 1]] * 2)
    first_level, second_level = measure_tokenizer_health(codes * [3.0, 1.0], codes, codebook_size=4)
    assert first_level == pytest.approx((0.5, 1, 6, 0.9, 0.5, 4))
    assert second_level == pytest.approx((0.5, 1, 4, 1, 0.5, 4))


def test_measure_tokenizer_health_detects_dominant_code_at_full_usage():
    codes = np.column_stack([np.arange(600) % 64, np.arange(600).clip(max=63)])
    uniform, skewed = measure_tokenizer_health(np.float32(codes), codes, codebook_size=64)
    assert (skewed.usage, skewed.max_items_per_code) == (1, 537)
    assert (uniform.is_collapsed, skewed.is_collapsed) == (False, True)


def test_check_not_collapsed_accepts_uniform_codes():
    check_not_collapsed(UNIFORM_CODES, 256)


@pytest.mark.parametrize(
    ("used_code_counts", "message"),
    [([4, 256, 256], "use 4 of level 1's 256 codes"), ([256, 1, 1], "share 256 code combinations")],
)
def test_check_not_collapsed_rejects_collapsed_codes(used_code_counts, message):
    with pytest.raises(SodaError, match=message):
        check_not_collapsed(UNIFORM_CODES % used_code_counts, 256)
