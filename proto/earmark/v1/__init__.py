"""The gRPC API: generated stubs, and the translation between messages and `earmark.api`."""
