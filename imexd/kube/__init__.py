"""Requests, list and watch. The only package that imports the Kubernetes client."""
