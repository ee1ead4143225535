"""The library: it offloads any `nn.Module`, and knows no other package than PyTorch."""
