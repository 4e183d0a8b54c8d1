"""JSON and YAML files that must be refused, and similar ones that must not."""

import pytest

from nnunet_mlm import InputError
from nnunet_mlm.config.parsing import MAX_DEPTH, MAX_JSON_BYTES, MAX_YAML_BYTES, read_json, read_yaml


def build_alias_chain(length, template):
    lines = [f"a{index}: &a{index} {template.replace('#', f'*a{index - 1}')}" for index in range(1, length)]
    return "\n".join(["a0: &a0 {x: 1}", *lines])


@pytest.mark.parametrize("read", [read_json, read_yaml])
def test_nesting_is_accepted_up_to_the_limit(tmp_path, read):
    path = tmp_path / "nested"
    path.write_text(text := "[" * MAX_DEPTH + "1" + "]" * MAX_DEPTH)
    assert str(read(path)) == text
    for depth in (MAX_DEPTH + 1, 30_000):
        path.write_text("[" * depth + "1" + "]" * depth)
        with pytest.raises(InputError, match=f"limit of {MAX_DEPTH} levels"):
            read(path)


@pytest.mark.parametrize("read", [read_json, read_yaml])
def test_a_key_may_repeat_only_in_another_mapping(tmp_path, read):
    path = tmp_path / "keys"
    path.write_text('{"labels": {"liver": 1}, "other": {"liver": 2}}')
    assert read(path) == {"labels": {"liver": 1}, "other": {"liver": 2}}
    path.write_text('{"labels": {"spleen": 3, "liver": 1, "liver": 2}}')
    with pytest.raises(InputError, match=r"keys.*duplicate key 'liver'"):
        read(path)


@pytest.mark.parametrize(("read", "max_bytes"), [(read_json, MAX_JSON_BYTES), (read_yaml, MAX_YAML_BYTES)])
def test_a_huge_file_and_a_directory_are_refused(tmp_path, read, max_bytes):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(max_bytes + 1)
    with pytest.raises(InputError, match=f"huge exceeds the limit of {max_bytes:,} bytes"):
        read(tmp_path / "huge")
    with pytest.raises(InputError, match="cannot be read"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        pytest.param(build_alias_chain(20, "[#, #, #, #]"), "aliases expanded", id="alias expansion"),
        pytest.param(build_alias_chain(14, "{<<: [#, #, #, #]}"), "aliases expanded", id="merge expansion"),
        pytest.param(build_alias_chain(100, "[#]"), "levels", id="alias depth"),
        pytest.param("a: 0x" + "f" * 5000, "characters", id="long integer"),
        ("a: &a {b: *a}", "contains it"),
        ("a: !!bool maybe", "not a valid bool"),
        ("a: !!timestamp today", "not a valid timestamp"),
        ("a: !!int ''", "not a valid int"),
        ("a: !!python/name:os.getcwd", "constructor"),
    ],
)
def test_malformed_yaml_is_refused(tmp_path, text, cause):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(InputError, match=rf"a\.yaml.*{cause}"):
        read_yaml(tmp_path / "a.yaml")


def test_a_merged_key_may_be_overridden(tmp_path):
    (tmp_path / "a.yaml").write_text("a: &a {x: 1, y: 2}\nb: {<<: *a, y: 3}")
    assert read_yaml(tmp_path / "a.yaml")["b"] == {"x": 1, "y": 3}
