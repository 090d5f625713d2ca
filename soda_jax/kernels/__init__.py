"""Pure functions of arrays, shared by both training steps and by retrieval."""
