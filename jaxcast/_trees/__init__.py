"""Walking pytrees: masks, a key for each leaf, and errors that name the leaf."""
