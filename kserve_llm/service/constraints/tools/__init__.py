"""From a tool's schema to the grammar of its arguments, and the check of a finished call."""
