import json

import pytest

import voirdire
from voirdire.core.errors import InvalidInputError
from voirdire.studies.agree.analysis import StoredTable
from voirdire.studies.agree.dataset import TableOptions, build_dataset, read_agree_table


@pytest.fixture
def read_ratings(tmp_path):
    def read_ratings(content, **options):
        path = tmp_path / ("labels.csv" if isinstance(content, str) else "labels.jsonl")
        text = content if isinstance(content, str) else "\n".join(map(json.dumps, content))
        path.write_text(text, encoding="utf-8")
        table_options = TableOptions(**options)
        dataset = build_dataset(read_agree_table(path, table_options), table_options)
        return StoredTable.from_dataset(dataset, {})

    return read_ratings


def create_rows(labels, judge):
    return [{"label": a, "judge": b} for a, b in zip(labels, judge, strict=True)]


@pytest.mark.parametrize(
    ("passed", "failed"),
    [
        (True, False),
        ("TRUE", "false"),
        (1, 0),
        ("1.0", "0,0"),
        ("Yes.", " no "),
        ("**PASS**", "Fail"),
        ("accept", "revise"),
        ("correct", "not correct"),
        ("C", "I"),
        ("да", "нет"),
        ("PASSED", "FAILED"),
        ("valid", "invalid"),
        ("верно", "неверно"),
        (1, -1),
    ],
)
def test_verdicts_are_read_in_any_spelling(read_ratings, passed, failed):
    table = read_ratings(create_rows([passed, failed], [failed, passed]))
    assert (table.scale.kind, table.labels, table.judge) == ("verdict", [1, 0], [0, 1])


@pytest.mark.parametrize("failure", [None, "", "ERROR", "timeout", -1, 99, "NaN", {"error": 503}])
def test_a_failed_call_is_never_a_verdict(read_ratings, failure):
    table = read_ratings(create_rows([True, False], [True, failure]))
    assert table.judge == [1, None]
    assert sum(table.unreadable.values()) == 1


@pytest.mark.parametrize("blank", [None, "", " ", "NA", "n/a", float("nan")])
def test_a_row_with_an_empty_label_is_unlabelled(read_ratings, blank):
    assert read_ratings(create_rows([blank, 0, 1], [1, 1, 1])).labels == [None, 0, 1]


def test_levels_take_the_common_scale_that_holds_the_labels(read_ratings):
    table = read_ratings(create_rows([2, 3, 4, 4, 3], ["５．０", "4,333", 0.667, 0, 6]))
    assert (table.scale.low, table.scale.high, table.scale.pass_from) == (1, 5, 4)
    assert table.judge == [5, 4.333, None, None, None]
    assert read_ratings(create_rows([2, 3], [0, 4]), scale="0-3").judge == [0, None]


def test_ones_and_twos_are_picks_unless_the_judge_goes_higher(read_ratings):
    assert read_ratings(create_rows([1, 2, 2], [2, "A", 0])).judge == [0, 1, None]
    assert read_ratings(create_rows([1, 2], [2, 4])).scale.kind == "level"
    assert read_ratings(create_rows([1, 1], [1, 0])).scale.kind == "verdict"


def test_pass_or_fail_labels_against_a_judge_that_gives_levels_or_probabilities(read_ratings):
    graded = create_rows([0, 1, 1, 0], [1, 4, 3, 0])
    with pytest.raises(InvalidInputError, match="`scale` 0-5 `pass_from` 3"):
        read_ratings(graded)
    table = read_ratings(graded, scale="1-5", pass_from=3)
    assert table.labels == [0, 1, 1, 0]
    assert (table.judge, table.judge_scale.pass_from) == ([1, 4, 3, None], 3)
    table = read_ratings(create_rows([0, 1], [0.6, 0.9]), pass_from=0.7)
    assert (table.judge, table.scale.pass_from) == ([0.6, 0.9], 0.7)


def test_custom_verdict_words(read_ratings):
    content = create_rows(["Safe", "unsafe", "safe"], ["safe", "UNSAFE", "error"])
    table = read_ratings(content, pass_values=["safe"], fail_values=["unsafe"])
    assert (table.labels, table.judge) == ([1, 0, 1], [1, 0, None])


def test_a_nested_pair_of_picks_is_both_orders(read_ratings):
    content = [
        {"label": 1, "judges": {"v1.5": [1, 2]}, "output_1": "long", "output_2": "x"},
        {"label": 2, "judges": {"v1.5": [None, 2]}, "output_1": "", "output_2": "xy"},
        {"label": 2, "judges": {}},
    ]
    table = read_ratings(content, judge_column="judges.v1.5")
    assert (table.judge, table.swapped) == ([1, None, None], [0, 0, None])
    assert table.lengths == [3, -2, 0]


def test_swapped_picks_can_be_given_by_position(read_ratings):
    text = "label,judge,again\nmodel_a,A,B\ntie,[[B]],tie\n"
    table = read_ratings(text, swapped_column="again", swapped_by_position=True)
    assert (table.labels, table.judge, table.swapped) == ([1, 0.5], [1, 0], [1, 0.5])


def test_raters_stand_in_for_a_missing_label_column(read_ratings):
    raters = {"rater_columns": ["a", "b", "c"]}
    assert read_ratings("judge,a,b,c\n1,0,1,1\n1,0,1,\n1,,,\n", **raters).labels == [1, None, None]
    assert read_ratings("judge,a,b,c\n1,2,5,5\n", **raters).labels == [4]


def test_rows_that_share_an_id_are_one_cluster(read_ratings):
    table = read_ratings("ID,Judge,Label\nq,1,1\nq,0,1\nr,1,0\n")
    assert (table.ids, table.clusters) == (["q (row 1)", "q (row 2)", "r"], [0, 0, 1])


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (
            "judge,label\n1,yes\n0,no\n1,maybe\n",
            {},
            "line 4: 'maybe' in column 'label' is not a pass",
        ),
        ("judge,label\n1,1\n2,5\n3,3\n3,99\n", {}, "line 5: '99' .* not a level from 1 to 5"),
        ("judge,label\n1,1\n0,0\n0,-1\n", {}, "line 4: '-1'"),
        ("judge,label\n", {}, "has no rows"),
        ("id,judge,label\n1,1,1\n2,0,1\n3,0,0\nTotal,1,2\n", {}, "line 5: is a row of totals"),
        ("judge,label\n1,1\n2,5\n3,3\n6,15\n", {}, "line 5: '15' .* not a level from 1 to 5"),
        ("gpt4,label\n1,1\n", {}, "no column 'judge' for `judge_column`. It has: .*gpt4"),
        ("judge,human\n1,1\n", {"label_column": "humna"}, "Did you mean 'human'"),
        ("judge,label\n1,1\n", {"scale": "5-1"}, "`scale` should"),
        ("judge,label\n1,3\n", {"pass_from": 9}, "at most 5"),
        ("judge,label\n1,1\n", {"pass_values": ["x"]}, "give both"),
        (
            "judge,label,size\n1,1,big\n",
            {"length_column": "size"},
            "line 2: 'big' .* is not a plain",
        ),
    ],
)
def test_invalid_input_names_the_location_and_the_cause(read_ratings, text, options, message):
    with pytest.raises(InvalidInputError, match=message):
        read_ratings(text, **options)


def test_failed_is_no_verdict_beside_another_word_for_fail(read_ratings):
    table = read_ratings(create_rows([1, 0, 0], ["passed", "fail", "failed"]))
    assert table.judge == [1, 0, None]


@pytest.mark.parametrize(
    ("levels", "span", "pass_from"),
    [
        ([1, 2, 3], (1, 3), 3),
        ([0, 1, 2] * 10, (0, 2), 2),
        ([1, 2, 3, 4] * 10, (1, 4), 3),
        ([1, 2, 3, 4, 5, 6, 7] * 10, (1, 7), 5),
        ([1, 2, 3] * 10 + [4], (1, 5), 4),
    ],
)
def test_a_short_scale_ends_where_its_ratings_do(read_ratings, levels, span, pass_from):
    scale = read_ratings(create_rows(levels, levels)).scale
    assert ((scale.low, scale.high), scale.pass_from) == (span, pass_from)


@pytest.mark.parametrize(
    ("labels", "judge", "options"),
    [
        ([1, 2, 3, 4, 5], [2, 4, 6, 8, 10], {}),
        ([1, 2, 3, 4, 5], [2, 4, 6, 8, 10], {"scale": "1-10"}),
        ([2, 4, 6, 8, 10], [1, 2, 3, 4, 5], {}),
        ([1, 2, 3, 4, 5], [0, 1, 2, 3, 4], {}),
        ([1, 2, 3, 4, 5], [0, 0, 0, 1, 1], {}),
        ([1, 2, 3, 4, 5], [0.1, 0.3, 0.5, 0.7, 0.9], {}),
        (["pass", "fail"], [5, 1], {}),
        ([1, 0], [100, 0], {}),
        ([1, 0], [2, 0], {"scale": "0-2"}),
    ],
)
def test_scales_that_may_differ_are_refused(read_ratings, labels, judge, options):
    with pytest.raises(InvalidInputError, match="scale`"):
        read_ratings(create_rows(labels * 10, judge * 10), **options)


@pytest.mark.parametrize(
    ("labels", "judge", "options"),
    [
        ([1, 2, 3, 4, 5], [2, 4, 6, 8, 10], {"scale": "1-10", "label_scale": "1-5"}),
        ([1, 2, 3, 4, 5], ["2/10", "4/10", "6 / 10", "8/10", "10/10"], {"label_scale": "1-5"}),
        ([1, 2, 3, 4, 5], ["1/5", "2/5", "3 out of 5", "4/5", "5/5"], {}),
        ([1, 2, 3, 4, 5], [0, 0, 0, 1, 1], {"scale": "0-1"}),
        ([1, 2, 3, 4, 5], ["fail", "fail", "fail", "pass", "pass"], {}),
        ([0, 1], [20, 80], {"scale": "0-100", "pass_from": 70}),
        (["fail", "pass"], ["1/5", "5/5"], {}),
    ],
)
def test_a_perfect_judge_on_its_own_scale_makes_no_error(labels, judge, options):
    result = voirdire.agree(create_rows(labels * 10, judge * 10), **options)
    assert (result.fp, result.fn, result.unscored, result.kappa) == (0, 0, 0, 1)
    assert result.tp * result.tn > 0
    assert "Confusion matrix" in str(result)


@pytest.mark.parametrize("column", ["question", "task", "source"])
def test_rows_that_share_a_question_are_one_cluster(read_ratings, column):
    text = f"id,{column},judge,label\n1,q,1,1\n2,r,0,1\n3,q,1,0\n"
    assert read_ratings(text).clusters == [0, 1, 0]
    assert read_ratings(text, cluster_column="id").clusters is None
    assert read_ratings(text.replace(",r,", ",q,")).clusters is None
