"""The passes that turn a graph into loops, fuse those, and plan their memory."""
