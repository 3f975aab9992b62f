"""The wire: each dialect turns its schema into a `Request`, and `Chunk`s back into its schema."""
