"""Recommenders without a neural network, which a trained model has to beat."""
