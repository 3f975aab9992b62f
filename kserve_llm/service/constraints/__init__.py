"""From schemas, regexes and tools to grammars that are known to compile."""
