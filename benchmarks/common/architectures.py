"""The field's deep architectures, written from their papers."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class BrainNetCNN(nn.Module):
    """Kawahara et al. 2017: edge-to-edge, edge-to-node and node-to-graph filters."""

    def __init__(self, regions: int, widths: tuple[int, int, int] = (32, 64, 256)) -> None:
        super().__init__()
        edge, node, graph = widths
        self.rows = nn.Conv2d(1, edge, (1, regions))
        self.columns = nn.Conv2d(1, edge, (regions, 1))
        self.to_nodes = nn.Conv2d(edge, node, (1, regions))
        self.to_graph = nn.Conv2d(node, graph, (regions, 1))
        self.head = nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(graph, 2))

    def forward(self, matrices: Tensor) -> Tensor:
        image = matrices[:, None]
        edges = F.leaky_relu(self.rows(image) + self.columns(image), 0.33)
        nodes = F.leaky_relu(self.to_nodes(edges), 0.33)
        return self.head(F.leaky_relu(self.to_graph(nodes), 0.33))


class BrainNetworkTransformer(nn.Module):
    """Kan et al. 2022: a region's connections are its token, and clusters of regions are read out.

    The cluster centres start orthonormal, as in the paper.
    """

    def __init__(self, regions: int, n_clusters: int = 10, hidden: int = 128) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.TransformerEncoderLayer(regions, 2, hidden, batch_first=True) for _ in range(2))
        )
        self.centres = nn.Parameter(nn.init.orthogonal_(torch.empty(n_clusters, regions)))
        self.narrow = nn.Linear(regions, 8)
        self.head = nn.Sequential(
            nn.Flatten(), nn.Linear(8 * n_clusters, 32), nn.LeakyReLU(), nn.Linear(32, 2)
        )

    def forward(self, matrices: Tensor) -> Tensor:
        regions = self.layers(matrices)
        membership = (regions @ self.centres.T).softmax(dim=2)
        clusters = membership.mT @ regions
        return self.head(F.leaky_relu(self.narrow(clusters)))


class ThresholdedGraphNetwork(nn.Module):
    """Two graph convolutions (Kipf and Welling 2017) over each scan's own strongest edges.

    As in BrainGNN (Li et al. 2021), the top tenth of the edges are kept with their weights, and a
    region's connections are its features. The nodes are concatenated, as in Cui et al. 2022. An
    edge that enters or leaves the graph makes the output jump, which no gradient shows.
    """

    def __init__(self, regions: int, hidden: int = 32, density: float = 0.1) -> None:
        super().__init__()
        self.n_kept = 2 * round(density * regions**2 / 2)
        self.layers = nn.ModuleList([nn.Linear(regions, hidden), nn.Linear(hidden, 8)])
        self.head = nn.Sequential(
            nn.Flatten(), nn.Linear(8 * regions, 32), nn.ReLU(), nn.Dropout(), nn.Linear(32, 2)
        )

    def forward(self, matrices: Tensor) -> Tensor:
        strongest = matrices.flatten(1).topk(self.n_kept, sorted=False).values
        threshold = strongest.amin(dim=1)[:, None, None]
        loops = torch.eye(matrices.shape[1], device=matrices.device)
        adjacency = matrices * (matrices >= threshold) + loops
        scale = adjacency.sum(dim=2, keepdim=True).rsqrt()
        nodes = matrices
        for layer in self.layers:
            nodes = F.leaky_relu(scale * (adjacency @ (scale * layer(nodes))), 0.2)
        return self.head(nodes)


class BinarizeInputs(nn.Module):
    """Thresholds the first `count` features, so that they have no gradient."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([(x[:, : self.count] > 0).to(x.dtype), x[:, self.count :]], dim=1)


def create_volume_cnn(side: int, widths: tuple[int, int] = (8, 16)) -> nn.Sequential:
    """Stack convolution, batch norm, max pooling and ReLU, as in Peng et al. 2021."""
    layers = []
    for n_inputs, n_outputs in pairwise((1, *widths)):
        layers += [
            nn.Conv3d(n_inputs, n_outputs, 3, padding=1),
            nn.BatchNorm3d(n_outputs),
            nn.MaxPool3d(2),
            nn.ReLU(),
        ]
    n_features = widths[-1] * (side // 2 ** len(widths)) ** 3
    return nn.Sequential(*layers, nn.Flatten(), nn.Dropout(), nn.Linear(n_features, 2))
