"""Dense products, and the tiles of every product."""
