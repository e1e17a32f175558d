import numpy as np

from tests.operators.sample import Draw, Sample

draw = Draw(42)

TEXTS = np.array([["  a bc  def ", "", "née-à--Paris-"], ["x", "-", "The 2 quick, brown fóxes"]], object)
WORDS = np.array(["The", "monday", "MONDAY", "", "Tree"], object)
NOTHING = np.empty((0,), object)


def tokenizer(x, **attributes):
    return Sample("Tokenizer", [x], {"mark": 0, "mincharnum": 1, "pad_value": "#"} | attributes, domain="com.microsoft")


def ngrams(x, **attributes):
    pool = [1, 2, 0, 1, 2, 2, 2, 0, 1, 1, 2, 0, 2, 2, 1]
    attributes = {
        **({"pool_strings": list(map(str, pool))} if x.dtype == object else {"pool_int64s": pool}),
        "ngram_counts": [0, 3, 9],
        "ngram_indexes": [7, 0, 2, 1, 6, 3, 5, 4],
        "weights": draw.floats(8).tolist(),
        "min_gram_length": 1,
        "max_gram_length": 3,
        "max_skip_count": 0,
        "mode": "TF",
    } | attributes
    return Sample("TfIdfVectorizer", [x], attributes)


SAMPLES = [
    Sample("StringConcat", [TEXTS, WORDS[:3]]),
    Sample("StringConcat", [np.array("a", object), np.array("é", object)]),
    Sample("StringSplit", [TEXTS], outputs=2),
    Sample("StringSplit", [TEXTS], {"maxsplit": 1}, outputs=2),
    Sample("StringSplit", [TEXTS], {"delimiter": "-"}, outputs=2),
    Sample("StringSplit", [np.array("a--b--c", object)], {"delimiter": "--", "maxsplit": 1}, outputs=2),
    *(
        Sample("StringNormalizer", [x], {"locale": "C", **attributes})
        for x, attributes in (
            (WORDS, {"case_change_action": "UPPER"}),
            (WORDS[None], {"stopwords": ["Monday", "the"]}),
            (WORDS, {"stopwords": ["monday"], "is_case_sensitive": 1, "case_change_action": "LOWER"}),
            (WORDS[None, 1:3], {"stopwords": ["monday"]}),
        )
    ),
    Sample("RegexFullMatch", [TEXTS], {"pattern": r"[\pL-]+|[[:alpha:]]"}),
    Sample("RegexFullMatch", [NOTHING], {"pattern": "a"}),
    tokenizer(TEXTS, tokenexp=r"[a-zA-Z0-9_]+", mincharnum=2),
    tokenizer(TEXTS[0], tokenexp=r"\pL|\pL\pL", mark=1),
    tokenizer(TEXTS, separators=[" ", "-+", ","], mincharnum=2, mark=1),
    tokenizer(TEXTS[1], separators=[""], mark=1),
    tokenizer(TEXTS[1], tokenexp="."),
    tokenizer(TEXTS, tokenexp="Z"),
    tokenizer(TEXTS, tokenexp="Z", mark=1),
    tokenizer(NOTHING, separators=[" "]),
    ngrams(draw.integers(5, 19, low=0, high=4)),
    ngrams(draw.integers(19, low=0, high=3, dtype=np.int32), max_skip_count=2, mode="TFIDF"),
    ngrams(draw.integers(5, 11, low=0, high=4).astype(str).astype(object), min_gram_length=2, mode="IDF"),
    ngrams(draw.integers(3, 2, low=0, high=3), max_skip_count=5, max_gram_length=2),
    ngrams(draw.integers(3, 0)),
]
