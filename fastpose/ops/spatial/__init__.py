"""Log-space message passing between joints' heat maps."""
