"""Who is in the clique, and in which slot."""
