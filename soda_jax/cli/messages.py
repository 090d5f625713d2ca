"""Conversion of library messages to terminal text: flag names and no control characters."""

import re

from absl import flags

from soda_jax.cli.interface import FLAGS

_FLAG_BY_PARAMETER = {name: name for name in FLAGS} | {
    "columns.user": "user_column",
    "columns.item": "item_column",
    "columns.time": "time_column",
    "columns.time_format": "time_format",
    "columns.text": "text_columns",
    "columns.event": "event_column",
    "columns.rating": "rating_column",
    "columns.quantity": "quantity_column",
    "columns.title": "title_column",
    "columns.item_key": "item_key_column",
    "columns.attributes": "attribute_columns",
    "mesh_axes": "mesh",
}
_FLAG_BY_BACKTICKED_TEXT = _FLAG_BY_PARAMETER | {
    f"{name}=False": f"no{name}"
    for name, flag in FLAGS.items()
    if flag.define is flags.DEFINE_boolean
}


def translate_parameters(message: str) -> str:
    """Replace every backticked parameter name that has a flag with that flag.

    >>> translate_parameters("Set `columns.time`, or pass `rescore=False` to `evaluate`.")
    'Set --time_column, or pass --norescore to `evaluate`.'
    """

    def translate_match(match: re.Match[str]) -> str:
        flag = _FLAG_BY_BACKTICKED_TEXT.get(match[1])
        return f"--{flag}" if flag else match[0]

    # Excluding spaces stops a stray backtick in user text from pairing with a parameter's.
    return re.sub(r"`([\w.=]+)`", translate_match, message)


def sanitize_text(text: str) -> str:
    """Replace unprintable characters with spaces, so user text cannot control the terminal."""
    return "".join(character if character.isprintable() else " " for character in text)


def format_message(message: str, multiline: bool = False) -> str:
    """Translate and sanitize an error or log message. Only `multiline` preserves newlines."""
    lines = message.split("\n") if multiline else [message]
    return "\n".join(sanitize_text(translate_parameters(line)) for line in lines)
