import gzip

import pytest

from voirdire.core.errors import InvalidInputError
from voirdire.data import documents
from voirdire.data.documents import MAX_DEPTH, read_document


@pytest.fixture
def read_content(tmp_path):
    def read_content(name, content):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_document(path)

    return read_content


def test_yaml_scalars_stay_text(read_content):
    document = read_content("a.yaml", "a: 010\nb: 1:30\nc: no\nd: 0.10\ne:\nf: null\ng: 'null'")
    assert list(document.values()) == ["010", "1:30", "no", "0.10", None, None, "null"]


def test_yaml_aliases_and_merges(read_content):
    document = read_content("a.yml", "- &usual {a: 1, b: 2}\n- *usual\n- {b: 3, <<: *usual}")
    assert document == [{"a": "1", "b": "2"}, {"a": "1", "b": "2"}, {"a": "1", "b": "3"}]


def test_a_yaml_tag_runs_nothing(read_content):
    assert read_content("a.yaml", "!!python/object/apply:os.getcwd [a]") == ["a"]


def test_json_numbers_keep_all_digits(read_content):
    text = "[0.80, 123456789012345678901234567890, 0.12345678901234567891, 1e400, NaN]"
    long_number = 123456789012345678901234567890
    assert read_content("a.json", text) == [
        0.8,
        long_number,
        "0.12345678901234567891",
        "1e400",
        None,
    ]


def test_a_byte_order_mark_and_gzip_are_read(read_content):
    assert read_content("a.json.gz", gzip.compress('\ufeff{"я": 1}'.encode())) == {"я": 1}


def build_alias_chain(width, length):
    levels = (f"- &a{n + 1} [{', '.join([f'*a{n}'] * width)}]" for n in range(length))
    return "\n".join(["- &a0 x", *levels])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '{"a": 1,\n "b": }', r"a.json, line 2: is not valid JSON"),
        ("a.json", '{"a": {"b": 1, "b": 2}}', "has the key 'b' twice"),
        ("a.json", " \n", "is empty"),
        ("a.json", "1" * 5000, "number too long"),
        ("a.json", '"é"'.encode("cp1252"), "save it as UTF-8"),
        ("a.json", "```json\n[1]\n```", "delete the Markdown code fence"),
        ("a.yaml", "```yaml\n- 1\n```", "delete the Markdown code fence"),
        ("a.json", "[" * (MAX_DEPTH + 1) + "]" * (MAX_DEPTH + 1), "nested more than 100"),
        ("a.json", "[" * 100_000, "nested more than 100"),
        ("a.json.gz", gzip.compress(b"[1, 2, 3]", mtime=0)[:-9], "not a complete gzip file"),
        ("a.yaml", "cases: []\nx: 1\ncases: []", "line 3: has the key 'cases' twice"),
        ("a.yaml", "a: 1\nb: 'open", "line 2: is not valid YAML"),
        ("a.yaml", "a: \x01", "is not valid YAML"),
        ("a.yaml", "a: 1\n---\nb: 2", "line 2: starts a second document"),
        ("a.yaml", "# nothing", "is empty"),
        ("a.yaml", "&a [*a]", "alias with no anchor"),
        ("a.yaml", "[a]: 1", "key that is not text"),
        ("a.yaml", "<<: text", "not a mapping"),
        ("a.yaml", "- " * 10_000, "nested more than 100"),
        ("a.yaml", build_alias_chain(width=1, length=MAX_DEPTH), "nested more than 100"),
        ("a.yaml", build_alias_chain(width=10, length=12), "aliases that expand past"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_error_message_names_the_cause(read_content, name, content, message):
    with pytest.raises(InvalidInputError, match=message):
        read_content(name, content)


def test_nesting_up_to_the_limit_is_read(read_content):
    text = "[" * MAX_DEPTH + "]" * MAX_DEPTH
    assert read_content("a.json", text) == read_content("a.yaml", text)


def test_the_size_limit_counts_unpacked_text(read_content, monkeypatch):
    monkeypatch.setattr(documents, "MAX_JSON_SIZE", documents.MEGABYTE)
    with pytest.raises(InvalidInputError, match="over the limit of 1 MB"):
        read_content("a.json.gz", gzip.compress(b" " * 2 * documents.MEGABYTE + b"1"))


def test_a_syntax_error_does_not_quote_the_line(read_content):
    with pytest.raises(InvalidInputError) as error_info:
        read_content("a.yaml", "api_key: sk-secret: oops")
    assert "secret" not in str(error_info.value)


def test_a_missing_file_is_bad_input(tmp_path):
    with pytest.raises(InvalidInputError, match=r"gone\.json: cannot be read"):
        read_document(tmp_path / "gone.json")


@pytest.mark.parametrize("name", ["texts.json", "texts.yaml"])
def test_lone_surrogate_is_replaced(tmp_path, name):
    (path := tmp_path / name).write_text(r'["cut \ud83d", "\uD83D\uDE00\ude00", "\\ud83d"]')
    assert read_document(path) == ["cut \ufffd", "\U0001f600\ufffd", r"\ud83d"]
