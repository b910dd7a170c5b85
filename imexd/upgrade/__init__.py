"""`imexd upgrade`: replace the supervisors of running pods in waves, while IMEX runs on."""
