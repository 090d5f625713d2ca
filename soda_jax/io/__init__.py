"""Atomic writes, file locks, array files and object stores."""
