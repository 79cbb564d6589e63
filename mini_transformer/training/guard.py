"""What happens to a gradient before the update: clipping, and the optional remedies for spikes."""

import torch
from torch import Tensor

from mini_transformer.config.schema import OptimConfig

DECAY, WARMUP = 0.97, 25  # of the running mean and variance of the gradient norm, as in ZClip
CLIP_Z, SKIP_Z = 2.5, 6.0


class Guard:
    """Decides with tensors alone, so that the host never waits for the answer."""

    def __init__(self, config: OptimConfig, device: torch.device) -> None:
        self.config = config
        self.state = {name: torch.zeros((), device=device) for name in ("count", "mean", "variance")}

    @torch.no_grad()
    def __call__(self, grads: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """Clips in place. Returns the norm before clipping, whether to skip the update, and whether ZClip acted.

        The last two are 0.0 or 1.0.
        """
        norm = torch.nn.utils.get_total_norm(grads)
        skip, clipped, allowed = ~norm.isfinite(), torch.zeros_like(norm), norm
        if self.config.adaptive_clip or self.config.skip_spikes:
            mean, sd = self.state["mean"].clone(), self.state["variance"].sqrt().clamp(min=1e-12)
            z = torch.where(self.state["count"] >= WARMUP, (norm - mean) / sd, 0.0)
            if self.config.skip_spikes:
                skip = skip | (z > SKIP_Z)
            if self.config.adaptive_clip:
                clipped = (z > CLIP_Z) & ~skip
                allowed = torch.where(z > CLIP_Z, mean + CLIP_Z**2 * sd / z, norm)
            # A spike enters the statistics only up to the threshold, so that it cannot hide the next one.
            self._learn(torch.where(z > SKIP_Z, mean + SKIP_Z * sd, norm if self.config.skip_spikes else allowed))
        if self.config.clip:
            allowed = allowed.clamp(max=self.config.clip)
        if self.config.clip or self.config.adaptive_clip:
            torch._foreach_mul_(grads, (allowed / norm.clamp(min=1e-12)).clamp(max=1))
        return norm, skip.float(), clipped.float()

    def _learn(self, norm: Tensor) -> None:
        count, mean, variance = self.state["count"], self.state["mean"], self.state["variance"]
        finite = norm.isfinite()
        count += finite
        rate = (1 / count.clamp(min=1)).clamp(min=1 - DECAY) * finite  # a plain average at first
        change = torch.where(finite, norm - mean, 0.0)
        mean += rate * change
        variance.copy_((1 - rate) * (variance + rate * change**2))
