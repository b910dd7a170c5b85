"""The operating system around imexd, such as the settings file of its systemd unit."""
