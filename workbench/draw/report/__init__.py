"""HTML reports and their sections: verification, outputs, timing charts and the diff of two models."""
