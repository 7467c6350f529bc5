"""The spatial model as a stock convolution. The torch.fft version is in the package, since the demo times it too."""

from torch import Tensor
from torch.nn.functional import conv2d, pad, softplus

from fastpose.evaluation.spatial_peer import StockModel
from fastpose.ops.spatial.plan import make_plan


class DirectModel(StockModel):
    """One grouped conv2d. It is fast for small kernels only."""

    def forward(self, heatmaps: Tensor) -> Tensor:
        plan = make_plan(heatmaps, self.weight, self.beta, self.eps)
        joints, sources = self.bias.shape
        priors = softplus(self.cropped(plan), self.beta).flip(2, 3).transpose(0, 1).flatten(0, 1)[:, None]
        padding = [
            n for axis in (plan.columns, plan.rows) for n in (axis.taps - 1 - axis.centre, axis.centre)
        ]
        maps = pad(heatmaps.clamp(min=self.eps), padding)
        messages = conv2d(maps, priors, softplus(self.bias, self.beta).T.flatten(), groups=sources)
        return messages.log().unflatten(1, (sources, joints)).sum(1)
