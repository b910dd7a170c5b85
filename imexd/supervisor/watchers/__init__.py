"""Whatever waits on a process. Watchers change no state: they post events."""
