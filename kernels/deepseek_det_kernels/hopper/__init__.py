"""Faster forms, for Hopper, of kernels that exist elsewhere. Each gives the other's bits.

They are written in Gluon, Triton's lower level. Its interface changes between releases, so they are
imported and used only where `launch.has_hopper_kernels` says so.
"""
