"""Item vectors from text or co-occurrence, and their whitening and smoothing."""
