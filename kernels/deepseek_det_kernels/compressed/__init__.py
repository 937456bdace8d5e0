"""DeepSeek-V4's attention. `compressed_format.py` has its records and its words."""
