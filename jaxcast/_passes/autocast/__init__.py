"""`autocast`: layers in 16 bits, and the rest in float32."""
