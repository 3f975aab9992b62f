"""Reply formats: how each family of models writes thinking and tool calls, and the parser that reads them."""
