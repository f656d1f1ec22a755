"""systemd integration: its service protocols, the unit files and their installation."""
