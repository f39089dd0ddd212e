"""Reading a jaxpr: what its primitives do, where its equations lie, and how values flow."""
