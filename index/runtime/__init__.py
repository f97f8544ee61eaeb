"""Devices and their memory, threads, batching and loop compilation."""
