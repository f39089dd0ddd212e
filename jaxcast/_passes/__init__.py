"""The passes over whole functions: a module or a folder for each."""
