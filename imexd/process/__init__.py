"""Running short-lived children."""
