"""Image files, and the processors that prepare their pixels for a vision tower."""
