"""A ready `Embed` for backbones that have none."""

from einops import rearrange
from torch import Tensor, nn

from ..geometry import cell_centres, ray_features
from ..interfaces import LatentShape
from ..values import Cameras
from .layers import like
from .transfer import upload


class PatchEmbed(nn.Module):
    """A linear embedding of square patches, with a ray through the centre of each."""

    def __init__(self, width: int, latent_shape: LatentShape, patch: int = 2) -> None:
        super().__init__()
        self.patch, self.grid = patch, (latent_shape[1] // patch, latent_shape[2] // patch)
        self.linear = nn.Linear(latent_shape[0] * patch**2, width)

    def patches(self, latents: Tensor) -> Tensor:
        """See `Embed`."""
        cells = rearrange(latents, "b t c (h p) (w q) -> b t h w (c p q)", p=self.patch, q=self.patch)
        return self.linear(like(cells, self.linear.weight))

    def cameras(self, cameras: Cameras, origin: Cameras) -> Tensor:
        """See `Embed`."""
        features = ray_features(cameras, origin, cell_centres(*self.grid))
        return upload(features.unflatten(2, self.grid), self.linear.weight.device)
