from tests.rig.twins import settle_fault


def free_pages(pool):
    pool.audit()
    return pool.full.available() // pool.page_size, pool.window.available() // pool.page_size


def test_every_new_slot_has_a_window_slot_at_the_same_offset(rig):
    pool, table = rig.windows(8, 4, 4), rig.table()
    pool.full.alloc(4)
    slots = pool.extend(table, [0], [0], [6])
    assert (slots.tolist(), pool.translate(slots).tolist()) == ([8, 9, 10, 11, 12, 13], [4, 5, 6, 7, 8, 9])
    assert pool.translate(pool.decode(table, [0, 1], [7, 1])).tolist() == [10, 12]
    assert pool.available() == pool.window.available() == 4


def test_translate_keeps_the_shape_and_contains_wild_slots(rig):
    pool = rig.windows(2, 2, 2)
    pool.alloc(2)
    assert pool.translate(rig.tensor([[3, -1], [0, 6], [4, 2**40]])).tolist() == [[3, -1], [0, 0], [0, 0]]
    assert pool.mapping.tolist() == [0, 0, 2, 3, 0, 0, -1]


def test_freeing_part_of_a_page_frees_its_peer_once(rig):
    pool = rig.windows(4, 4, 4)
    slots = pool.alloc(4)
    pool.free_window(slots[:1])
    assert pool.translate(slots).tolist() == [0] * 4
    pool.free_window(slots[1:])
    assert free_pages(pool) == (3, 4)


def test_release_after_evict_never_frees_page_zero(rig):
    pool, table = rig.windows(4, 4, 4), rig.table()
    pool.extend(table, [0], [0], [8])
    pool.evict(table, [0], [0], [4])
    pool.release(table, [0], [0], [8])
    assert free_pages(pool) == (4, 4)
    assert pool.window.alloc(16).tolist()[::4] == [12, 16, 4, 8]


def test_consecutive_evictions_tile(rig):
    pool, table = rig.windows(4, 4, 4), rig.table()
    slots = pool.extend(table, [0], [0], [16])
    for start, end, evicted in [(0, 3, 0), (3, 6, 4), (6, 13, 12)]:
        pool.evict(table, [0], [start], [end])
        assert pool.translate(slots).tolist() == [0] * evicted + slots[evicted:].tolist()
        assert pool.window.available() == evicted
    assert free_pages(pool) == (0, 3)


def test_a_reissued_page_never_carries_its_former_peer(rig):
    pool, table = rig.windows(1, 8, 4), rig.table()
    for free in (
        lambda slots: pool.release(table, [0], [0], [4]),
        pool.free,
        lambda slots: pool.free_segments([slots]),
        pool.full.free,
    ):
        slots = pool.extend(table, [0], [0], [4])
        former = pool.translate(slots)[0].item()
        free(slots)
        assert pool.translate(slots).tolist() == [0] * 4
        pool.alloc(1)
        assert pool.translate(slots).tolist() == [former + 4, 0, 0, 0]
        pool.free(slots)


def test_a_short_side_refuses_for_both(rig):
    for full_pages, window_pages in [(8, 2), (2, 8)]:
        pool, table = rig.windows(full_pages, window_pages, 4), rig.table()
        assert (pool.alloc(9), pool.extend(table, [0], [0], [9]), pool.fits(9)) == (None, None, False)
        assert free_pages(pool) == (full_pages, window_pages)


def test_a_tail_extend_takes_window_pages_for_the_tail_only(rig):
    pool, table = rig.windows(8, 3, 2), rig.table()
    slots = pool.extend(table, [0, 1], [0, 0], [7, 4], window_starts=[5, 2])
    assert pool.translate(slots).tolist() == [0, 0, 0, 0, 2, 3, 4, 0, 0, 6, 7]
    pool.release(table, [0, 1], [0, 0], [7, 4], evicted=[5, 2])
    assert pool.window.available() == 6
    assert free_pages(pool) == (8, 3)


def test_remap_gives_a_page_a_peer_that_is_freed_with_it(rig):
    pool = rig.windows(2, 2, 2)
    slots = pool.alloc(2)
    pool.free_window(slots)
    pool.remap(slots, pool.window.alloc(2))
    assert (pool.translate(slots).tolist(), free_pages(pool)) == ([4, 5], (1, 1))
    pool.free(slots)
    assert free_pages(pool) == (2, 2)


def test_freeing_the_full_side_alone_leaves_the_peer_to_its_owner(rig):
    pool = rig.windows(2, 2, 2)
    slots = pool.alloc(2)
    window_slots = pool.translate(slots)
    pool.full.free_segments([slots])
    assert free_pages(pool) == (2, 1)
    pool.window.free_segments([window_slots])
    assert free_pages(pool) == (2, 2)


def test_growing_the_full_side_alone_leaves_no_hole_in_a_page_that_has_a_peer(rig):
    pool, table = rig.windows(2, 2, 4), rig.table()
    pool.extend(table, [0], [0], [2])
    pool.full.extend(table, [0], [2], [5])
    assert pool.translate(table[0, :5]).tolist() == [4, 5, 6, 7, 0]


def test_evict_segments_frees_only_the_peers_and_counts_them_at_once(rig):
    pool = rig.windows(5, 5, 2)
    slots = pool.alloc(10)
    pool.evict_segments(iter([slots[6:9], slots[:0], rig.place(slots[:2].int())]))
    assert (pool.window.available(), pool.stats().host_syncs) == (6, 0)
    assert pool.translate(slots).tolist() == [0, 0, 4, 5, 6, 7, 0, 0, 0, 0]
    assert (pool.window.free_pages().tolist(), free_pages(pool)) == ([4, 5, 1], (0, 3))


def test_evicting_a_segment_twice_is_a_fault_and_the_count_is_corrected(rig):
    pool = rig.windows(3, 3, 2)
    slots = pool.alloc(6)
    pool.evict_segments([slots[2:4]])
    pool.evict_segments([slots[:4]])
    assert (settle_fault(pool), free_pages(pool)) == (("double_free", 2, "evict_segments"), (0, 2))
