"""Tests of the translation from parameter names to flags."""

import pytest

from soda_jax.cli.messages import translate_parameters


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Set `out` or `min_count`.", "Set --out or --min_count."),
        ("`columns.user`", "--user_column"),
        ("`columns.item`", "--item_column"),
        ("`columns.time`", "--time_column"),
        ("`columns.time_format`", "--time_format"),
        ("`columns.text`", "--text_columns"),
        ("`mesh_axes`", "--mesh"),
        ("`exclude_seen=False`", "--noexclude_seen"),
        ("Column 'a`b' is missing; set `items`.", "Column 'a`b' is missing; set --items."),
    ],
)
def test_translate_parameters_substitutes_flags(message, expected):
    assert translate_parameters(message) == expected


@pytest.mark.parametrize(
    "message",
    ["out", "`train`", "`soda-jax report --out x`", "`columns`", "`verify=False`", "`k=3`"],
)
def test_translate_parameters_preserves_other_text(message):
    assert translate_parameters(message) == message
