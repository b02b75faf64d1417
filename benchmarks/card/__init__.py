"""Training on a CUDA card, real or stood in for: what the demo and the GPU check share."""
