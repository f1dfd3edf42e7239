import json

import pytest

from isotrope.corpus import DataError, Pair, ReadOptions, ScoredPair, Split, read


def test_triplets(save):
    path = save("t.csv", "anchor,positive,negative,score\na|b,c|d,e|f,0.1\ng,h,,1\n")
    assert read(path).pairs == [Pair("a|b", "c|d", ("e|f",)), Pair("g", "h")]


def test_flagembedding_lists(save, caplog):
    records = [{"query": "q", "pos": ["a", "b|c"], "neg": ["n"]}, {"query": "r", "pos": []}]
    expected = [Pair("q", "a", ("n",)), Pair("q", "b|c", ("n",))]
    assert read(save("f.jsonl", "\n".join(map(json.dumps, records)))).pairs == expected
    assert "1 rows with no positive" in caplog.text
    assert read(save("f.csv", "query,pos,neg\nq,\"['a', 'b|c']\",['n']\n")).pairs == expected


SCORED = "a,b,5\na,c,1.5\nd,e,3\nf,g,0\n"


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        ("sentence1,sentence2,score\n" + SCORED, {}),
        ("sentence1;sentence2;label\n" + SCORED.replace(",", ";").replace(".", ","), {}),
        (SCORED, {"anchor": "1", "positive": "2", "score": "3"}),
        (
            SCORED.replace(",", ";").replace(".", ","),
            {"anchor": "1", "positive": "2", "score": "3"},
        ),
    ],
)
def test_high_scores_are_positives_and_low_ones_negatives(save, caplog, content, columns):
    corpus = read(save("s.csv", content), ReadOptions(columns))
    assert corpus.pairs == [Pair("a", "b", ("c",)), Pair("f", "f", ("g",))]
    assert corpus.scores[1:3] == [ScoredPair("a", "c", 1.5), ScoredPair("d", "e", 3)]
    assert "1 pairs from training, scored between 2 and 3.5" in caplog.text
    task = corpus.linking(Split(1.0))
    assert (task.queries, task.candidates, task.answers) == (["a"], ["b", "c", "e", "g"], [[0]])


def test_a_label_beside_a_positive_is_a_score_only_if_it_holds_scores(save):
    topics = read(save("t.csv", "anchor,positive,label\na,b,billing\nc,d,\n"))
    assert topics.pairs == [Pair("a", "b"), Pair("c", "d")]
    truths = read(save("s.csv", "anchor,positive,label\na,b,TRUE\na,d,False\n"))
    assert truths.pairs == [Pair("a", "b", ("d",))]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("sentence1,sentence2,label\na,b,neutral\n", "'neutral', which is not a number"),
        ("anchor,positive,score\na,b,nan\n", "line 2: 'score' is 'nan', which is not a number"),
        ("anchor,positive,score\na,b,0\n", "every score is 0"),
        ("sentence1,sentence2,label\na,b,0\na,c,1\na,d,2\n", "--column score=label"),
        ("id,text\n1,a\n1,b\n", "line 3: the id '1' already belongs"),
        ("text,label\na,\n", "line 2: 'label' is empty"),
        (SCORED, "if it has no header, --column"),
    ],
)
def test_bad_tables(save, content, message):
    with pytest.raises(DataError, match=message):
        read(save("s.csv", content))


def test_labelled_texts_pair_within_their_label_and_link_to_its_exemplars(save):
    corpus = read(save("l.csv", "text,category\nlost,card\nstolen,card\nfee,cost\nrate,cost\n"))
    examples, task = corpus.examples(Split(0.0)), corpus.linking(Split(1.0))
    partners = {"lost": "stolen", "stolen": "lost", "fee": "rate", "rate": "fee"}
    assert dict(zip(examples.anchors, examples.positives, strict=True)) == partners
    assert task.answers == [[0], [1]]
    assert task.candidates == [partners[query] for query in task.queries]


def test_a_text_column_goes_by_id_or_by_place(save, caplog):
    assert read(save("t.csv", "id,text\n07,one\n08,\n")).documents() == {"07": "one"}
    assert "1 rows with no text" in caplog.text
    assert read(save("t.csv", "Text\none\n\ntwo\n")).documents() == {"1": "one", "2": "two"}
