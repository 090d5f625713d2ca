"""Tests of the hash-based dropout."""

import jax
import numpy as np

from soda_jax.kernels.dropout import Dropout

ONES = np.ones((400, 250), np.float32)
DROPOUT = Dropout.from_key(0.25, jax.random.key(0))


def test_dropout_rescales_retained_elements():
    output = np.asarray(DROPOUT(ONES))
    np.testing.assert_allclose(np.unique(output), [0, 4 / 3], rtol=1e-6)


def test_dropout_zeroes_elements_at_rate():
    assert abs(np.mean(np.asarray(DROPOUT(ONES)) == 0) - 0.25) < 0.005


def test_dropout_masks_are_uncorrelated_across_positions_sites_and_keys():
    mask = np.asarray(DROPOUT(ONES))
    other_dropout = Dropout.from_key(0.25, jax.random.key(1))
    for other_mask in (
        np.roll(mask, 1, 0),
        np.roll(mask, 1, 1),
        DROPOUT.fold_in(0)(ONES),
        other_dropout(ONES),
    ):
        assert abs(np.corrcoef(mask.ravel(), np.ravel(other_mask))[0, 1]) < 0.015


def test_share_across_shares_masks_only_within_group():
    first, second, third = np.asarray(DROPOUT.share_across(np.array([3, 3, 4]))(ONES[:3]))
    assert (first == second).all()
    assert (first != third).any()


def test_dropout_with_zero_rate_is_identity():
    np.testing.assert_array_equal(Dropout.from_key(0.0, jax.random.key(0))(ONES), ONES)
