"""Decoding: converts any supported audio to chunks of mono samples at the analysis rate."""
