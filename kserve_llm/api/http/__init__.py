"""What every dialect shares on the wire: bodies, routing, keys, streams and the request log."""
