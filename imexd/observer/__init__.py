"""`imexd observe`: the loop of watch/, for an IMEX that something else runs.

It cannot import supervisor/, or anything else that changes the machine. `make lint` checks that.
"""
