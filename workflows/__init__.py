"""Each command as a plain function, in the module of its name, and the command line over them."""
