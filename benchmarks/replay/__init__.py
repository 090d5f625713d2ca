"""Replays the last periods of a log, with an update after each."""
