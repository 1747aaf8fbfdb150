from typing import get_args

import networkx as nx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from deca_ds.algorithm.topology import build_topology
from deca_ds.config import GraphName, OwnGraph
from deca_ds.errors import ConfigError

NAMES = get_args(GraphName)


def check_sound(topology):
    clients = range(topology.clients)
    used = nx.empty_graph(topology.clients)
    for t in range(topology.period + 1):
        matrix = topology.matrix(t)
        assert matrix.min() > -1e-12
        np.testing.assert_allclose([matrix.sum(axis=0), matrix.sum(axis=1)], 1)
        for i in clients:
            assert topology.sources(i, t) == {j: matrix[i, j] for j in clients if j != i and matrix[i, j]}
            assert topology.targets(i, t) == [j for j in clients if j != i and matrix[j, i]]
            used.add_edges_from((i, j) for j in topology.sources(i, t))
    assert all(topology.neighbours(i) == sorted(used[i]) for i in clients)
    assert topology.max_degree == max(degree for _, degree in used.degree)
    assert 0 < topology.spectral_gap <= 1

    tree = nx.empty_graph(topology.clients, nx.DiGraph)
    tree.add_edges_from((i, child) for i in clients for child in topology.children(i))
    assert nx.is_arborescence(tree)
    assert all(topology.parent(child) == i and used.has_edge(i, child) for i, child in tree.edges)
    assert nx.dag_longest_path_length(tree) <= nx.diameter(used)


@pytest.mark.parametrize("name", NAMES)
@given(clients=st.integers(1, 24), seed=st.integers(0, 2**32 - 1))
def test_named_graphs_are_doubly_stochastic_connected_and_spanned(name, clients, seed):
    check_sound(build_topology(name, clients, seed))


@given(st.integers(2, 12), st.integers(0, 1000), st.floats(0, 1))
def test_any_connected_edge_list_gets_sound_weights(clients, seed, density):
    graph = nx.compose(
        nx.random_labeled_tree(clients, seed=seed), nx.gnp_random_graph(clients, density, seed)
    )
    check_sound(build_topology(OwnGraph(edges=list(graph.edges)), clients))


def test_metropolis_weights_follow_the_larger_degree():
    path = build_topology(OwnGraph(edges=[(0, 1), (1, 2), (2, 1)]), 3)
    np.testing.assert_allclose(path.matrix() * 3, [[2, 1, 0], [1, 1, 1], [0, 1, 2]])


def test_a_directed_matrix_is_used_as_given():
    matrix = [[0.75, 0.25, 0], [0, 0.75, 0.25], [0.25, 0, 0.75]]
    topology = build_topology(OwnGraph(matrix=matrix), 3)
    check_sound(topology)
    assert topology.matrix().tolist() == matrix


@pytest.mark.parametrize(
    ("name", "clients", "neighbours"),
    [
        ("ring", 8, [1, 7]),
        ("torus", 12, [1, 3, 4, 8]),
        ("torus", 7, [1, 6]),
        ("star", 4, [1, 2, 3]),
        ("bipartite", 5, [2, 3, 4]),
        ("exponential", 16, [1, 2, 4, 8, 12, 14, 15]),
    ],
)
def test_neighbours_of_the_first_client(name, clients, neighbours):
    assert build_topology(name, clients).neighbours(0) == neighbours


def test_spectral_gaps_match_their_closed_forms():
    assert build_topology("ring", 8).spectral_gap == pytest.approx(2 / 3 * (1 - np.cos(2 * np.pi / 8)))
    assert build_topology("star", 8).spectral_gap == pytest.approx(1 / 8)
    assert build_topology("complete", 8).spectral_gap == 1


def test_one_peer_reaches_the_exact_average_in_log_n_single_messages():
    topology = build_topology("one-peer-exponential", 8)
    assert [list(topology.sources(0, t)) for t in range(4)] == [[7], [6], [4], [7]]
    assert (topology.matrix(2) @ topology.matrix(1) @ topology.matrix(0) == 1 / 8).all()
    assert topology.spectral_gap == 1


def test_the_seed_alone_decides_a_random_graph():
    first, again, other = (build_topology("erdos-renyi", 16, seed).matrix() for seed in (1, 1, 2))
    assert (first == again).all() and (first != other).any()


def test_the_tree_of_a_path_is_rooted_in_its_middle():
    assert build_topology(OwnGraph(edges=[(i, i + 1) for i in range(8)]), 9).parent(4) is None


@pytest.mark.parametrize("name", ["torus", "erdos-renyi", "one-peer-exponential"])
def test_sparse_graphs_stay_sparse_at_1024_clients(name):
    assert build_topology(name, 1024).max_degree < 32


@pytest.mark.parametrize(
    ("graph", "reason"),
    [
        ({"edges": [(0, 1)]}, "disconnected.*client 2"),
        ({"edges": []}, "disconnected"),
        ({"edges": [(0, 1), (1, 3)]}, "outside 0 to 2"),
        ({"edges": [(0, 1), (1, 2), (2, 2)]}, "to itself"),
        ({"matrix": [[1, 0], [0, 1]]}, "3 x 3"),
        ({"matrix": [[1, 0, 0], [0, 1, 0], [0, 0, 1]]}, "disconnected"),
        ({"matrix": [[0.33] * 3] * 3}, "row 0 sums to 0.99"),
        ({"matrix": [[0.5, 0.25, 0.25]] * 3}, "column 0 sums to 1.5"),
        ({"matrix": [[1.5, -0.5, 0], [-0.5, 1, 0.5], [0, 0.5, 0.5]]}, "negative"),
        ({"matrix": [[0, 1, 0], [0, 0, 1], [1, 0, 0]]}, "without ever mixing"),
    ],
)
def test_a_graph_that_cannot_reach_the_mean_is_refused_with_the_reason(graph, reason):
    with pytest.raises(ConfigError, match=reason):
        build_topology(OwnGraph(**graph), 3)
