"""How the bundled list of names is made."""
