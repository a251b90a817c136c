"""NFNets trained with adaptive gradient clipping. See docs/nfnet.md."""

from examples.nfnet.model import ARCHITECTURES, Architecture, NFNet
from examples.nfnet.pretrained import from_timm_state_dict

__all__ = ["ARCHITECTURES", "Architecture", "NFNet", "from_timm_state_dict"]
