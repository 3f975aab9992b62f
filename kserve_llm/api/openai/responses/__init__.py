"""/v1/responses: conversations as lists of items, which the server may keep."""
