from imexd.entry import imexd

imexd()
