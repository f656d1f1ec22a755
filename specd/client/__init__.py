"""The client library: a blocking and an asyncio client over the same I/O-independent call state."""
