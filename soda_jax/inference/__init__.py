"""The `Recommender`, which serves a finished run in the user's item ids."""
