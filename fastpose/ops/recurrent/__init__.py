"""The recurrent scan: every cell, depth and direction."""
