"""The model's weights, their expected shapes, and running operations with them."""
