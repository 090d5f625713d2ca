"""Optimizers with their learning-rate schedules."""
