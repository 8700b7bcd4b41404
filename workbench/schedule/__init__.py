"""From stages to a plan: which stages share a kernel, its loops and tiles, its buffers and its cost."""
