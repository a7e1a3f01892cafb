from hypothesis import given
from hypothesis import strategies as st

from itw.data import plan
from itw.data.seeds import derive_seed

sizes = st.builds(plan.Sizes, st.integers(1, 9), st.integers(1, 30), st.booleans(), st.booleans())
samples, workers = st.integers(0, 200), st.integers(1, 8)


def flat(spans):
    return [place for span in spans for place in span]


@given(samples, sizes)
def test_update_k_takes_the_next_global_batch(count, sizes):
    expected = [list(range(count))[at : at + sizes.update] for at in range(0, count, sizes.update)]
    if sizes.drop_last:
        expected = [update for update in expected if len(update) == sizes.update]
    updates = list(plan.even_updates(count, sizes))
    assert [flat(update) for update in updates] == expected
    assert plan.count_updates(count, sizes) == len(expected)
    for update in updates:
        assert {len(span) for span in update[:-1]} <= {sizes.batch}
        assert 0 < len(update[-1]) <= sizes.batch


@given(samples, sizes, workers)
def test_dealing_gives_each_micro_batch_once_and_each_worker_equally_many(count, sizes, workers):
    for update in plan.even_updates(count, sizes):
        hands = [plan.deal(update, rank, workers) for rank in range(workers)]
        assert {len(hand) for hand in hands} == {-(-len(update) // workers)}
        in_turn = [card for turn in zip(*hands, strict=True) for card in turn]
        assert [span for span, filler in in_turn if not filler] == list(update)
        assert not any(filler for _, filler in hands[0])


@given(samples, sizes, st.data())
def test_starting_after_any_update_gives_the_rest(count, sizes, data):
    updates = list(plan.even_updates(count, sizes))
    done = data.draw(st.integers(0, len(updates)))
    position = updates[done - 1][-1].stop if done else 0
    assert list(plan.even_updates(count, sizes, position)) == updates[done:]


@given(st.lists(st.integers(1, 6), max_size=30), sizes, st.data())
def test_a_batch_samplers_batches_stay_whole(lengths, sizes, data):
    updates = list(plan.given_updates(lengths, sizes))
    kept = [len(span) for update in updates for span in update]
    assert kept == (lengths[: len(kept)] if sizes.drop_last else lengths)
    for update in updates[:-1]:
        if sizes.by_samples:
            assert len(flat(update[:-1])) < sizes.update <= len(flat(update))
        else:
            assert len(update) == sizes.micro_batches
    done = data.draw(st.integers(0, len(updates)))
    position = updates[done - 1][-1].stop if done else 0
    assert list(plan.given_updates(lengths, sizes, position)) == updates[done:]


@given(
    st.lists(st.tuples(st.integers(0, 9), st.integers(0, 99), st.sampled_from("ab")), unique=True)
)
def test_different_keys_give_different_seeds(keys):
    assert len({derive_seed(*key) % 2**32 for key in keys}) == len(keys)
