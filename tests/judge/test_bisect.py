"""A call that raises is halved until the points that go through are reached."""

from oracle.judge.bisect import bisected


def pieces(bad, count, calls):
    made = []

    def attempt(part):
        made.append(part)
        return not bad & set(part)

    def halves(part, went_through):
        return [] if went_through or len(part) == 1 else [part[: len(part) // 2], part[len(part) // 2 :]]

    return list(bisected(range(count), False, attempt, halves, calls)), made


def test_one_bad_point_is_isolated_in_two_calls_a_halving():
    found, made = pieces({700}, 1024, 64)
    assert [list(part) for part, went_through in found if not went_through] == [[700]]
    assert len(made) == 20


def test_every_point_ends_in_one_piece_when_the_calls_run_out():
    found, made = pieces(set(range(0, 1024, 3)), 1024, 10)
    assert len(made) == 10
    assert sorted(point for part, _ in found for point in part) == list(range(1024))
