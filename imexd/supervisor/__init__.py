"""`imexd run`: the loop of watch/, plus all that acts on IMEX, the machine and the cluster."""
