"""The train state, the two jitted steps, the epoch loop, checkpoints and validation."""
