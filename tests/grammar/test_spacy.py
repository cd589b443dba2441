import pytest

from tests.grammar import toy
from treeproj_fast.grammar import Settings, train_grammar

spacy = pytest.importorskip("spacy")


def test_the_component_has_benepars_attributes(tmp_path):
    import treeproj_fast.spacy_component  # noqa: F401  an installed package's entry point does this

    train_grammar(toy.treebank(60), None, Settings(members=1, epochs=3, batch=8), out=tmp_path)
    nlp = spacy.blank("en")
    nlp.add_pipe("treeproj", config={"model": str(tmp_path)})
    with pytest.raises(ValueError, match="sentencizer"):
        nlp("she put it")
    nlp.add_pipe("sentencizer", first=True)
    parsed, empty = nlp.pipe([" she put the big-bader\non a kiper", " "])
    (sentence,) = spacy.tokens.Doc(nlp.vocab).from_bytes(parsed.to_bytes()).sents
    place = "(PP (IN on) (NP (DT a) (NN kiper)))"
    verb_phrase = f"(VP (VBD put) (NP (DT the) (NN big-bader)) {place})"
    assert sentence._.parse_string == f"(S (NP (PRP she)) {verb_phrase})"
    subject, predicate = sentence._.children
    assert (subject._.labels, predicate._.labels) == (("NP",), ("VP",))
    assert [span.text for span in predicate._.children] == ["put", "the big-bader", "on a kiper"]
    assert predicate._.parse_string == verb_phrase and predicate._.parent == sentence
    assert len(list(sentence._.constituents)) == 12 and sentence._.parent is None
    assert (predicate[0]._.parse_string, predicate[0]._.labels) == ("(VBD put)", ())
    with pytest.raises(ValueError, match="not a constituent"):
        _ = sentence[1:3]._.labels
    assert empty.text == " "
