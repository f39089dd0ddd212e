"""From a call with any arguments to a compiled, rewritten program."""
