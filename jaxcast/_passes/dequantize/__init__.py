"""`dequantizing`: a function for arrays, run on `Quantized` arguments."""
