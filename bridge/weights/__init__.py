"""Where each weight lives, and the stores that weights move between."""
