"""The HTTP and JSON interface, and the page."""

from earmark.server.http.exchange import Resources
from earmark.server.http.listener import HttpServer

__all__ = ["HttpServer", "Resources"]
