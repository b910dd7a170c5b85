"""`imexd verify`: share GPU memory between the ranks of a job, and explain what fails."""
