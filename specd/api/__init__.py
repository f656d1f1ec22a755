"""Request and response formats that the daemon and `specd batch` share. Nothing here performs I/O."""
