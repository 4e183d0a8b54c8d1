from nnunet_mlm.runtime.threads import prefetch_map


def test_results_keep_their_order_and_items_are_read_only_a_little_ahead():
    items = iter(range(100))
    results = prefetch_map(str, items, 2)
    assert [next(results), next(results)] == ["0", "1"]
    assert next(items) <= 4
    assert list(results)[-1] == "99"
