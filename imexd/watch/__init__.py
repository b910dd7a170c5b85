"""Watch an IMEX and report on it: all that `imexd run` and `imexd observe` have in common.

Nothing here starts, stops or signals IMEX, or writes outside imexd's own state.
"""
