"""The gRPC server. It translates and guards; the index does the work."""
