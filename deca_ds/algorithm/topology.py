"""Which clients are neighbours, their mixing weights, and the trees along which they sum."""

import math
import random
from collections.abc import Callable, Iterable
from functools import cache, cached_property, reduce

import networkx as nx
import numpy as np

from deca_ds.config import GraphName, OwnGraph
from deca_ds.errors import ConfigError

#: (i, j, t) -> the share of neighbour j in client i's mix at the t-th gossip.
Weight = Callable[[int, int, int], float]

_TOLERANCE = 1e-6  # of a row or column sum of the user's matrix
_MOST_ROOTS = 64


class Tree:
    """Shortest paths to a root."""

    def __init__(self, graph: nx.Graph, root: int) -> None:
        self._graph, self._root = graph, root
        self.depths: dict[int, int] = nx.single_source_shortest_path_length(graph, root)
        self.height = max(self.depths.values())
        self.parent, self.children = cache(self._parent), cache(self._children)

    def _parent(self, client: int) -> int | None:
        # Where there is a choice, it varies, so that no neighbour passes on everybody's messages.
        nearer = self._at(client, -1)
        return nearer[(self._root + client) % len(nearer)] if nearer else None

    def _children(self, client: int) -> list[int]:
        return [other for other in self._at(client, 1) if self.parent(other) == client]

    def _at(self, client: int, deeper: int) -> list[int]:
        return sorted(
            other for other in self._graph[client] if self.depths[other] == self.depths[client] + deeper
        )


class Topology:
    """A connected graph with doubly stochastic weights that repeat every `period` gossips.

    A client's own weight is never stored: it is whatever its neighbours leave of 1.
    """

    def __init__(self, graph: nx.Graph, weight: Weight, period: int = 1) -> None:
        self.clients: int = len(graph)
        self.members: list[int] = sorted(graph)
        self.period = period
        self.max_degree: int = max(degree for _, degree in graph.degree)
        self._graph = graph
        self._weight = weight
        self._parents = {child: parent for parent, child in nx.bfs_edges(graph, _middle(graph))}

    def neighbours(self, client: int) -> list[int]:
        """Every client that `client` ever sends to or receives from."""
        return sorted(self._graph[client])

    def sources(self, client: int, t: int) -> dict[int, float]:
        """The clients that `client` mixes in at the t-th gossip, with their weights."""
        return {j: weight for j in self.neighbours(client) if (weight := self._weight(client, j, t))}

    def targets(self, client: int, t: int) -> list[int]:
        """The clients that mix `client` in at the t-th gossip."""
        return [j for j in self.neighbours(client) if self._weight(j, client, t)]

    def parent(self, client: int) -> int | None:
        """The next client towards the root of a shallow spanning tree; None at the root."""
        return self._parents.get(client)

    def children(self, client: int) -> list[int]:
        return [j for j in self.neighbours(client) if self._parents.get(j) == client]

    @cached_property
    def trees(self) -> list[Tree]:
        """The shallowest: one from each client of a ring or a complete graph, and only the hub's of a star."""
        roots = {_middle(self._graph), *self.members[:: math.ceil(self.clients / _MOST_ROOTS)]}
        trees = [Tree(self._graph, root) for root in sorted(roots)]
        least = min(tree.height for tree in trees)
        return [tree for tree in trees if tree.height == least]

    def matrix(self, t: int = 0) -> np.ndarray:
        """W with x+ = W x at the t-th gossip."""
        matrix = np.zeros((self.clients, self.clients))
        for client in range(self.clients):
            sources = self.sources(client, t)
            matrix[client, list(sources)] = list(sources.values())
        np.fill_diagonal(matrix, 1 - matrix.sum(axis=1))
        return matrix

    @cached_property
    def symmetric(self) -> bool:
        """Whether neighbours always give each other the same weight."""
        turns = range(self.period)
        return all(
            self._weight(i, j, t) == self._weight(j, i, t) for i, j in self._graph.edges for t in turns
        )

    @cached_property
    def spectral_gap(self) -> float:
        """The share of the clients' disagreement that one gossip removes in the long run: 1 - |lambda_2|."""
        product = reduce(lambda done, t: self.matrix(t) @ done, range(1, self.period), self.matrix(0))
        rest = product - 1 / self.clients
        eigenvalues = np.linalg.eigvalsh(rest) if np.allclose(rest, rest.T) else np.linalg.eigvals(rest)
        # Rounded first, or the root would blow the round-off of an exact average up into a visible figure.
        return float(1 - np.abs(eigenvalues).max().round(12) ** (1 / self.period))


def build_topology(spec: GraphName | OwnGraph, clients: int, seed: int = 0) -> Topology:
    if isinstance(spec, OwnGraph):
        if spec.matrix is not None:
            return _from_matrix(spec.matrix, clients)
        return _metropolis(_from_edges(spec.edges or [], clients))
    if clients == 1:
        return _metropolis(nx.empty_graph(1))
    if spec == "one-peer-exponential":
        return _one_peer(clients)
    return _metropolis(_named(spec, clients, seed))


def among(clients: list[int], edges: list[tuple[int, int]]) -> Topology:
    """Metropolis weights on the clients that are left."""
    return _metropolis(_graph(clients, edges))


def _graph(clients: Iterable[int], edges: list[tuple[int, int]]) -> nx.Graph:
    graph = nx.empty_graph(clients)
    graph.add_edges_from(edges)
    return graph


def _named(name: GraphName, clients: int, seed: int) -> nx.Graph:
    match name:
        case "ring":
            return nx.cycle_graph(clients)
        case "complete":
            return nx.complete_graph(clients)
        case "star":
            return nx.star_graph(clients - 1)
        case "bipartite":
            return nx.complete_bipartite_graph(clients // 2, clients - clients // 2)
        case "exponential":
            return nx.circulant_graph(clients, _hops(clients))
        case "torus":
            rows = max(rows for rows in range(1, math.isqrt(clients) + 1) if clients % rows == 0)
            grid = nx.grid_2d_graph(rows, clients // rows, periodic=True)
            return nx.convert_node_labels_to_integers(grid, ordering="sorted")
        case "erdos-renyi":
            # Twice the threshold of connectedness: sparse, and nearly always connected at the first draw.
            chance, draws = 2 * math.log(clients) / clients, random.Random(seed)
            while not nx.is_connected(graph := nx.gnp_random_graph(clients, chance, draws)):
                pass
            return graph
    raise ConfigError(f"unknown topology {name!r}")


def _hops(clients: int) -> list[int]:
    """The powers of two below `clients`."""
    return [2**power for power in range((clients - 1).bit_length())]


def _metropolis(graph: nx.Graph) -> Topology:
    degree = dict(graph.degree)
    return Topology(graph, lambda i, j, t: 1 / (1 + max(degree[i], degree[j])))


def _one_peer(clients: int) -> Topology:
    """At the t-th gossip each client takes half of the client 2^t places behind it."""
    hops = _hops(clients)

    def weight(i: int, j: int, t: int) -> float:
        return 0.5 if (i - j) % clients == hops[t % len(hops)] else 0.0

    return Topology(nx.circulant_graph(clients, hops), weight, period=len(hops))


def _from_edges(edges: list[tuple[int, int]], clients: int) -> nx.Graph:
    for edge in edges:
        if not all(0 <= end < clients for end in edge):
            raise ConfigError(f"topology: edge {list(edge)} names a client outside 0 to {clients - 1}")
        if edge[0] == edge[1]:
            raise ConfigError(f"topology: edge {list(edge)} joins a client to itself; leave it out")
    graph = _graph(range(clients), edges)
    apart = sorted(set(graph) - nx.node_connected_component(graph, 0))
    if apart:
        raise ConfigError(
            f"topology: the graph is disconnected, so the clients could never agree: no path leads from "
            f"client 0 to client {apart[0]} ({len(apart)} of {clients} are cut off); add an edge"
        )
    return graph


def _from_matrix(rows: list[list[float]], clients: int) -> Topology:
    if len(rows) != clients or any(len(row) != clients for row in rows):
        raise ConfigError(
            f"topology: the matrix must be {clients} x {clients}, a row and a column per client"
        )
    matrix = np.array(rows)
    if matrix.min() < 0:
        i, j = np.argwhere(matrix < 0)[0]
        raise ConfigError(f"topology: matrix[{i}][{j}] is {matrix[i, j]:g}; weights cannot be negative")
    for line, sums in (("row", matrix.sum(axis=1)), ("column", matrix.sum(axis=0))):
        worst = int(np.abs(sums - 1).argmax())
        if abs(sums[worst] - 1) > _TOLERANCE:
            raise ConfigError(
                f"topology: the matrix is not doubly stochastic, so gossip would move the clients' mean: "
                f"{line} {worst} sums to {sums[worst]:.7g}, not 1. With 'edges', the weights are worked out"
            )
    graph = _from_edges([(i, j) for i, j in np.argwhere(matrix).tolist() if i != j], clients)
    topology = Topology(graph, lambda i, j, t: rows[i][j])
    if matrix.diagonal().max() < _TOLERANCE and topology.spectral_gap < _TOLERANCE:
        raise ConfigError(
            "topology: the matrix passes values round in a cycle without ever mixing them; "
            "give the clients some weight of their own, on the diagonal"
        )
    return topology


def _middle(graph: nx.Graph) -> int:
    """A client near the centre. Two sweeps stand in for the exact centre, which takes one per client."""

    def longest_path(start: int) -> list[int]:
        return max(nx.single_source_shortest_path(graph, start).values(), key=len)

    first = min(graph)
    from_first = longest_path(first)
    across = longest_path(from_first[-1])
    middle = across[len(across) // 2]
    return middle if len(longest_path(middle)) < len(from_first) else first
