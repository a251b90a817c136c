"""NFNets trained with adaptive gradient clipping. See docs/nfnet.md."""
