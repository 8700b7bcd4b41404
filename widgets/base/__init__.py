"""The `View` base class, the canvas, shared controls and widget lifetime management."""
