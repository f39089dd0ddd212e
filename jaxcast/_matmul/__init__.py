"""Products under a recipe, in float16, and with `Quantized` weights.

what a product is      operations.py, product.py, factors.py, sharding.py
what is rounded        layer.py, with recipes.py and rounding.py; half.py, with powers.py
how it is computed     routes/, where table.py decides
what users call        dot.py, gradients.py
"""
