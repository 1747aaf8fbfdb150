from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from math import ceil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from deca_ds.errors import DataError
from deca_ds.integrations.sampling import ClientOrder, ClientStream, align
from deca_ds.world import local_worlds


def aligned(sizes, per_step=None):
    def client(world):
        try:
            order = ClientOrder(range(sizes[world.client]))
            align(order, world, per_step[world.client] if per_step else 1)
            assert len(order) == len(list(order))
            return list(order)
        finally:
            world.close()

    with ThreadPoolExecutor(len(sizes)) as pool:
        return list(pool.map(client, local_worlds(len(sizes))))


@given(st.lists(st.tuples(st.integers(1, 60), st.integers(1, 4)), min_size=1, max_size=4))
def test_clients_take_equally_many_steps_and_use_all_their_data_evenly(clients):
    sizes, per_step = zip(*clients, strict=True)
    orders = aligned(sizes, per_step)
    longest = max(ceil(size / each) for size, each in clients)
    for order, (size, each) in zip(orders, clients, strict=True):
        assert ceil(len(order) / each) == longest
        uses = Counter(order)
        assert set(uses) == set(range(size))
        assert max(uses.values()) - min(uses.values()) <= 1


@given(st.integers(2, 4), st.integers(4, 40))
def test_clients_with_the_same_data_never_draw_the_same_item_at_a_step(clients, size):
    assert all(len(set(step)) == clients for step in zip(*aligned([size] * clients), strict=True))


def test_a_fixed_order_of_data_that_no_other_client_can_hold_is_kept():
    assert aligned([5, 3]) == [[0, 1, 2, 3, 4], [0, 1, 2, 0, 1]]


def test_a_client_without_data_is_named():
    with pytest.raises(DataError, match="client 1 has no training batch"):
        aligned([3, 0])


def test_an_order_can_be_moved_and_lengthened_in_the_middle_of_a_pass():
    order = ClientOrder(range(5))
    items = iter(order)
    first = next(items)
    order.offset, order.length = 2, 7
    assert [first, *items] == [0, 3, 4, 1, 2, 2, 3]


@given(st.integers(1, 4), st.integers(1, 12))
def test_a_divided_stream_still_shows_a_client_every_example(ways, size):
    for turn in range(ways):
        assert sorted(islice(ClientStream(range(size), turn, ways), size)) == list(range(size))
