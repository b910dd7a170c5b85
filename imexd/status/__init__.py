"""A node's status, the forms in which it travels, and the verdict on whether a job can run."""
