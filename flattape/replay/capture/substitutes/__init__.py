"""What traced code calls in place of the functions that a symbol cannot intercept."""
