"""From a graph to fused, partitioned statements over buffers. All backends share this."""
