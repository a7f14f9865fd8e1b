"""From "wrong" to its cause: replay, shrink and doctor."""
