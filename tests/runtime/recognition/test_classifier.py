import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.galleries import create_descriptors, create_gallery
from tokencut_rt import TokenCutError
from tokencut_rt.models.descriptors import COLOUR_BIN_COUNT
from tokencut_rt.models.detector import SHIPPED_BACKBONE
from tokencut_rt.models.gallery_file import MAX_EXAMPLES
from tokencut_rt.runtime.recognition.embedding import get_embedder, normalise_rows
from tokencut_rt.runtime.recognition.voting import ClassVotes, vote_classes
from tokencut_rt.runtime.structures.class_matches import ClassMatches


@given(st.lists(st.integers(1, 20), min_size=1, max_size=20), st.integers(0, 19))
def test_known_kinds_match_and_unknown_kinds_do_not(example_counts, query_count):
    examples = {str(i): create_descriptors(i, n) for i, n in enumerate(example_counts)}
    queries = [create_descriptors(kind, seed=1) for kind in range(query_count)]
    matches = create_gallery(**examples).match_objects(
        np.vstack([create_descriptors(0, 0), *queries])
    )
    assert matches.ids.tolist() == [i if i < len(examples) else -1 for i in range(query_count)]
    assert ((matches.scores >= 0) & (matches.scores <= 1)).all()


def test_quantised_projection_matches_float_projection():
    embedder, descriptors = get_embedder(SHIPPED_BACKBONE), create_descriptors(0, 21)
    space = embedder.space
    expected = (descriptors[:, : len(space.mean)] - space.mean) @ space.projection
    actual = embedder.project_tokens(descriptors)
    np.testing.assert_allclose(normalise_rows(actual), normalise_rows(expected), atol=2e-3)


def test_colour_separates_equal_shapes():
    gallery = create_gallery(
        orange=create_descriptors(0, colour_bin=1), lemon=create_descriptors(0, colour_bin=2)
    )
    queries = [create_descriptors(0, colour_bin=index, seed=1) for index in (2, 1, 3)]
    assert gallery.match_objects(np.vstack(queries)).names == ["lemon", "orange", None]
    assert gallery.find_confusable_classes() == []


def test_colour_does_not_select_a_less_similar_class():
    cow, other = create_descriptors(0, noise=0), create_descriptors(1, noise=0)
    black_cow, brown_cow, brown_horse = cow.copy(), cow.copy(), 0.45 * cow + 0.55 * other
    black_cow[0, -COLOUR_BIN_COUNT:][:2] = 0.4, 0.6
    gallery = create_gallery(cow=black_cow, horse=brown_horse)
    assert gallery.get_classifier().find_nearest_classes(brown_cow).tolist() == [0]
    assert gallery.match_objects(brown_cow).names == [None]


def test_colour_is_ignored_for_a_class_of_many_colours():
    cars = np.vstack([create_descriptors(0, colour_bin=index, seed=index) for index in range(4)])
    query = create_descriptors(0, colour_bin=9, seed=9)
    assert create_gallery(car=cars).match_objects(query).names == ["car"]


def test_confusable_classes_are_reported_and_stay_unnamed():
    bolts = create_descriptors(0, noise=0.1), create_descriptors(0, noise=0.1, seed=1)
    gallery = create_gallery(m8=bolts[0], nut=create_descriptors(1), m10=bolts[1])
    assert gallery.find_confusable_classes() == [("m8", "m10")]
    assert gallery.match_objects(create_descriptors(0, noise=0.1, seed=2)).names == [None]


def test_duplicate_examples_do_not_tighten_the_threshold():
    example, query = create_descriptors(0), create_descriptors(0, noise=0.8, seed=1)
    single = create_gallery(bolt=example).match_objects(query)
    repeated = create_gallery(bolt=example.repeat(5, 0)).match_objects(query)
    assert repeated.names == single.names == ["bolt"]
    assert repeated.scores == pytest.approx(single.scores, abs=1e-3)


def test_removal_renumbers_classes_and_rejects_unknown_items():
    gallery = create_gallery(bolt=create_descriptors(0), nut=create_descriptors(1))
    query, removed = create_descriptors(1, seed=1), gallery.examples[0]
    earlier = gallery.match_objects(query)
    gallery.remove_class("bolt")
    assert gallery.match_objects(query).ids.tolist() == [0]
    assert earlier.names == ["nut"]
    with pytest.raises(TokenCutError, match=r"example must be in gallery\.examples"):
        gallery.remove_example([gallery.examples[0], removed])
    with pytest.raises(TokenCutError, match="class_name must be in the gallery"):
        gallery.remove_class("bolt")
    assert len(gallery) == 1


def test_example_limit_adds_nothing():
    gallery = create_gallery(bolt=create_descriptors(0))
    with pytest.raises(TokenCutError, match="at most 10,000 examples, got 10,001"):
        gallery.insert_examples(gallery.examples * MAX_EXAMPLES)
    assert len(gallery) == 1


def collect_voted_names(class_ids, votes, gallery_names):
    frames = [
        ClassMatches(np.array([index]), np.float32([0.8 if index >= 0 else 0.2]), gallery_names)
        for index in class_ids
    ]
    return [vote_classes([votes], matches).names[0] for matches in frames]


def test_vote_ignores_brief_changes_and_follows_lasting_ones():
    names = collect_voted_names([0] * 10 + [1, -1, -1, 0] + [1] * 20, ClassVotes(), ("bolt", "nut"))
    assert names[:14] == ["bolt"] * 14
    assert names[-1] == "nut"


def test_vote_ignores_one_match_of_an_unknown_object():
    assert set(collect_voted_names([-1] * 10 + [0, -1], ClassVotes(), ("bolt",))) == {None}


def test_vote_restarts_when_the_gallery_changes():
    votes = ClassVotes()
    collect_voted_names([1] * 10, votes, ("bolt", "nut"))
    assert collect_voted_names([0], votes, ("washer",)) == ["washer"]
