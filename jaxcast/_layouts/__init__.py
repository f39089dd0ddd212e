"""How checkpoints lay quantized tensors out. Each layout is a module."""
