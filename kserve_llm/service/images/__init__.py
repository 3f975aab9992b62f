"""From the images that a request names to their places in a prompt."""
