"""How checkpoints lay quantized tensors out. `models.LAYOUTS` lists those of other tools."""
