"""The phases, the decision, and the loop that carries it out."""
