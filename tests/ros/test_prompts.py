import pytest

from tokencut_rt.errors import SettingsError
from tokencut_rt.ros.prompts import parse_correction, parse_prompt_list


def test_json_object_is_one_prompt_and_list_has_one_for_each_object():
    (prompt,) = parse_prompt_list('{"points": [[1, 2], [3, 4]], "negative_points": [[5, 6]]}')
    assert (prompt.points, prompt.negative_points) == (((1, 2), (3, 4)), ((5, 6),))
    assert len(parse_prompt_list('[{"points": [1, 2]}, {"box": [0, 0, 9, 9]}]')) == 2


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("320, 240", "must be JSON"),
        ("[320, 240]", "JSON object"),
        ('{"mask": "mask.png"}', "keys among"),
        ('{"points": [[1, 2, 3]]}', "points"),
    ],
)
def test_malformed_prompt_error_names_the_cause(text, cause):
    with pytest.raises(SettingsError, match=cause):
        parse_prompt_list(text)


def test_correction_requires_an_id_as_number_or_text():
    for object_id in ("7", '"7"'):
        parsed_id, prompt = parse_correction(f'{{"object_id": {object_id}, "points": [1, 2]}}')
        assert (parsed_id, prompt.points) == (7, ((1, 2),))
    for text in ('{"points": [1, 2]}', '{"object_id": true}', "[]"):
        with pytest.raises(SettingsError, match="object_id must be"):
            parse_correction(text)
