"""Peers from the objects of NVIDIA's DRA driver."""
