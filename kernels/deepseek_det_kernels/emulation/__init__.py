"""What the kernels compute on a Hopper GPU, computed on a CPU with the same bits.

`tensor_core.py` and `special.py` are the hardware's two inexact units. All other arithmetic is
IEEE float32, one rounded operation at a time. Addresses, ties and the cache's formats are those of
`cpu/`, whose functions take the arithmetic as an argument.
"""
