"""Add SpatialModel to a network of your own that emits one map of logits per joint.

In these toy images a head is red, and both hands and a stray blob are the same green. The network sees too
little at once to tell those three apart. The spatial model does it by where they lie from the head.
"""

import torch
from torch import nn

from fastpose.functional import decode_heatmaps, heatmap_loss, heatmap_targets, spatial_softmax
from fastpose.nn import SpatialModel

SIZE = (32, 32)


def draw(count):
    """Images, and the x, y of head, left hand and right hand."""
    head = 10 + 12 * torch.rand(count, 1, 2)
    xy = head + torch.tensor([[0, 0], [7, 5], [-7, 5]]) + torch.randn(count, 3, 2)
    blobs = heatmap_targets(torch.cat([xy, 31 * torch.rand(count, 1, 2)], 1), SIZE)
    images = torch.stack([blobs[:, 0], blobs[:, 1:].amax(1)], 1)
    return images + 0.02 * torch.randn_like(images), xy


def main():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(2, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 3, 1))
    # The priors start from the training labels, in heat-map pixels.
    spatial = SpatialModel(joints=3, kernel_size=41).init_from_keypoints(draw(500)[1])
    # Weight decay would flatten the priors, so they get none.
    optimiser = torch.optim.AdamW(
        [{"params": network.parameters()}, {"params": spatial.parameters(), "weight_decay": 0}], lr=0.05
    )

    for _ in range(100):
        images, xy = draw(16)
        logits = network(images)
        log_energies = spatial(spatial_softmax(logits))  # The layer takes non-negative maps, not logits.
        targets = heatmap_targets(xy, SIZE)
        loss = heatmap_loss(logits, targets) + heatmap_loss(log_energies, targets)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()

    images, xy = draw(200)
    with torch.no_grad():
        logits = network(images)
        outputs = {"network alone": logits, "with spatial model": spatial(spatial_softmax(logits))}
    errors = {}
    for name, maps in outputs.items():
        errors[name] = (decode_heatmaps(maps, log=True)[0] - xy).norm(dim=-1).mean().item()
        print(f"{name:20}mean error {errors[name]:.2f} px")
    return errors


if __name__ == "__main__":
    main()
