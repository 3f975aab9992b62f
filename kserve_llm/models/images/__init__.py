"""Vision towers, and the form in which their features reach the decoder."""
