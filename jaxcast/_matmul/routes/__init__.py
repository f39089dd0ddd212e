"""The ways to compute a product. `multiply.py` is the way in, and `table.py` picks one."""
