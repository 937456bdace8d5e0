"""`deepseek-det diff`: why two runs gave other answers. It needs no model."""
