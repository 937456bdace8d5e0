"""How the ranks find each other, send bytes, and notice that one of them is lost."""
