"""Small versions of architectures used for fMRI, and the table of cases that the tests share."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.nn import functional as F

N_ROWS, N_REGIONS, N_TIMEPOINTS = 24, 5, 8


class BrainNetCNN(nn.Module):
    """Kawahara et al. 2017: edge-to-edge, edge-to-node and node-to-graph filters."""

    def __init__(self, regions, widths=(3, 4, 6), n_edge_layers=1):
        super().__init__()
        edge, node, graph = widths
        fan_in = [1] + [edge] * (n_edge_layers - 1)
        self.rows = nn.ModuleList(nn.Conv2d(c, edge, (1, regions)) for c in fan_in)
        self.columns = nn.ModuleList(nn.Conv2d(c, edge, (regions, 1)) for c in fan_in)
        self.to_nodes = nn.Conv2d(edge, node, (1, regions))
        self.to_graph = nn.Conv2d(node, graph, (regions, 1))
        self.head = nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(graph, 2))

    def forward(self, matrices):
        x = matrices[:, None]
        for row, column in zip(self.rows, self.columns, strict=True):
            x = F.leaky_relu(row(x) + column(x), 0.33)
        x = F.leaky_relu(self.to_nodes(x), 0.33)
        return self.head(F.leaky_relu(self.to_graph(x), 0.33))


class RowTransformer(nn.Module):
    """After Kan et al. 2022: each region's connections are a token, and time series go unused."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoderLayer(N_REGIONS, 1, 8, batch_first=True)
        self.head = nn.Linear(N_REGIONS * N_REGIONS, 2)

    def forward(self, series, matrices):
        return self.head(self.encoder(matrices).flatten(1))


class GraphNetwork(nn.Module):
    """One round of message passing over a graph that all scans share."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(N_REGIONS, 4), nn.Linear(4 * N_REGIONS, 2)

    def forward(self, nodes, edge_index):
        h = self.embed(nodes)
        h = h.index_add(1, edge_index[1], h[:, edge_index[0]])
        return self.head(h.tanh().flatten(1))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(N_REGIONS, 6, batch_first=True), nn.Linear(6, 2)

    def forward(self, series):
        return self.head(self.lstm(series)[0].mean(dim=1))


def make_regularized_mlp():
    return nn.Sequential(
        nn.BatchNorm1d(10), nn.Dropout(0.2), nn.Linear(10, 8), nn.BatchNorm1d(8),
        nn.ReLU(inplace=True), nn.Dropout(0.2), nn.Linear(8, 2),
    )  # fmt: skip


def make_temporal_cnn():
    return nn.Sequential(nn.Conv1d(N_TIMEPOINTS, 3, 3), nn.GELU(), nn.Flatten(), nn.Linear(9, 2))


def make_volume_cnn():
    return nn.Sequential(
        nn.Conv3d(1, 2, 3, padding=1), nn.ReLU(), nn.MaxPool3d(2), nn.Flatten(), nn.Linear(16, 2)
    )


def symmetrize(x):
    return (x + x.mT) / 2


@dataclass
class ModelCase:
    make: Callable
    shapes: list
    path: str = "dense"
    mask: torch.Tensor | None = None
    forward_args: tuple = ()
    prepare: Callable = lambda x: x
    wrap: Callable = lambda model: model
    y: torch.Tensor = field(default_factory=lambda: torch.arange(N_ROWS) % 2)

    def build(self, device="cpu"):
        """Return a trained model that is still in train mode, its inputs and its forward args."""
        torch.manual_seed(0)
        signs = 2.0 * self.y - 1
        inputs = tuple(
            self.prepare(torch.randn(N_ROWS, *s) + torch.tensordot(signs / 2, torch.randn(s), 0))
            .to(device, torch.float64)
            for s in self.shapes
        )  # fmt: skip
        model, forward_args = (
            self.make().double().to(device),
            tuple(e.to(device) for e in self.forward_args),
        )
        optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
        for _ in range(25):
            optimizer.zero_grad()
            z = model(*inputs, *forward_args)
            z = z if z.shape[1] > 1 else F.pad(z, (1, 0))
            F.cross_entropy(z, self.y.to(device)).backward()
            optimizer.step()
        return self.wrap(model), inputs if len(inputs) > 1 else inputs[0], forward_args or None


EDGES = torch.arange(N_REGIONS * N_REGIONS).view(1, N_REGIONS, N_REGIONS)
MATRIX = (N_REGIONS, N_REGIONS)
RING = torch.tensor([[0, 1, 2, 3, 4, 0], [1, 2, 3, 4, 0, 2]])
PARCELS = (torch.arange(64) // 22).view(1, 1, 4, 4, 4)

MODEL_ZOO = {
    "logistic regression": ModelCase(lambda: nn.Linear(10, 1), [(10,)], "fast"),
    "MLP": ModelCase(make_regularized_mlp, [(10,)], "fast"),
    "BrainNetCNN": ModelCase(
        lambda: BrainNetCNN(N_REGIONS), [MATRIX], mask=EDGES.minimum(EDGES.mT), prepare=symmetrize
    ),
    "transformer": ModelCase(RowTransformer, [(2, N_REGIONS), MATRIX]),
    "graph network": ModelCase(GraphNetwork, [MATRIX], forward_args=(RING,)),
    "LSTM": ModelCase(Recurrent, [(4, N_REGIONS)]),
    "1-D CNN": ModelCase(make_temporal_cnn, [(N_TIMEPOINTS, N_REGIONS)]),
    "3-D CNN": ModelCase(make_volume_cnn, [(1, 4, 4, 4)], mask=PARCELS),
    "TorchScript": ModelCase(make_regularized_mlp, [(10,)], "fast", wrap=torch.jit.script),
    "torch.compile": ModelCase(make_regularized_mlp, [(10,)], "fast", wrap=torch.compile),
    "DataParallel": ModelCase(make_regularized_mlp, [(10,)], "fast", wrap=nn.DataParallel),
}
