"""Keeps IMEX alive while supervisors come and go. It has no policy, and seldom changes."""
