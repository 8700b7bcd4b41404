"""The schedule view: its history of versions, its panels and its background jobs."""
