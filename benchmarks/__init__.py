"""Measurements of torch_dtr beside plain PyTorch and its peers. Run them with scripts/benchmark."""
