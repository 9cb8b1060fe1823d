"""What was released still holds. Additions are free; no pin is edited to make a change pass.

Each release has a folder named after its commit, with the `fixtures` that it wrote and the `pins`
that it measured on them. `write_release.py` adds one. `manual` has the manual's programs, as users
copied them. Nothing here imports a name that the manual does not show.
"""
