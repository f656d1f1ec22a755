"""The Unix socket server, and the connection limits that it shares with HTTP."""
