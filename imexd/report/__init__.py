"""What the node tells the outside: state folder, HTTP, metrics, systemd."""
