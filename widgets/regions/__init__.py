"""The region view and its animation player."""
