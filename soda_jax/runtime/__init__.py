"""Devices and hosts: the mesh, compilation, precision, progress and allocator settings."""
