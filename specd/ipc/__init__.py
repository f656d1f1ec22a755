"""Inter-process communication: the messages, their encoding and the sockets that carry them."""
