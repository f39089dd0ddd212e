"""`quantize_weights`: finding a model's weights in its program, and rounding them with care."""
