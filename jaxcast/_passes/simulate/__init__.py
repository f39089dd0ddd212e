"""`simulate`: a recipe on each product that has a weight."""
