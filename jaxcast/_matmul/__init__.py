"""Products under a recipe, and the rounding of gradients."""
