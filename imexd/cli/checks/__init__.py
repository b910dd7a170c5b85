"""The checks of `imexd doctor`. None of them changes anything."""
