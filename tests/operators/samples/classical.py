"""The operators of ai.onnx.ml."""

import numpy as np
from onnx import numpy_helper

from tests.operators.sample import Draw, Sample, fixed

draw = Draw(41)
TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"]
ON_STEPS = "the inputs lie on the thresholds, where the result jumps"


def ml(op_type, *inputs, version=1, outputs=1, no_gradient="", expected=None, **attributes):
    options = {"domain": "ai.onnx.ml", "domain_version": version, "no_gradient": no_gradient, "expected": expected}
    return Sample(op_type, list(inputs), attributes, outputs=outputs, **options)


def numbers(count, **bounds):
    return draw.floats(count, **bounds).tolist()


def tensor(data, dtype):
    return numpy_helper.from_array(np.array(data, dtype))


def linear(op_type, x, count, **attributes):
    tables = {"coefficients": numbers(count * x.shape[-1]), "intercepts": numbers(count)}
    return ml(op_type, x, outputs=1 + (op_type == "LinearClassifier"), **tables | attributes)


def machine(kernel, vectors):
    return {"kernel_type": kernel, "kernel_params": [0.3, 0.5, 3.0], "support_vectors": numbers(vectors * 5)}


def svm_classifier(kernel, counts, *, probabilities=False, **attributes):
    classes, vectors = len(counts), sum(counts)
    pairs = classes * (classes - 1) // 2
    attributes |= machine(kernel, vectors) | {"coefficients": numbers((classes - 1) * vectors), "rho": numbers(pairs)}
    if probabilities:
        attributes |= {"prob_a": numbers(pairs, high=0), "prob_b": numbers(pairs)}
        attributes["no_gradient"] = "the probabilities come from an iteration that stops by a threshold"
    return ml("SVMClassifier", draw.floats(19, 5), outputs=2, vectors_per_class=counts, **attributes)


def gappy(*shape, dtype=np.float32):
    """Whole numbers, which often equal a threshold, and some NaNs."""
    return np.where(draw.floats(*shape) > 1.4, np.nan, draw.integers(*shape, low=-2, high=3)).astype(dtype)


def numbered_trees(votes, targets, low=-2.0):
    """Six full trees of depth three with every kind of test, and a seventh that is only a leaf."""
    modes = [f"BRANCH_{name}" for name in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]
    nodes = [(tree, node) for tree in range(6) for node in range(15)] + [(6, 0)]
    inner = [tree < 6 and node < 7 for tree, node in nodes]
    cast = [(*node, target) for node, each in zip(nodes, inner, strict=True) if not each for target in targets]
    return {
        "nodes_treeids": [tree for tree, _ in nodes],
        "nodes_nodeids": [node for _, node in nodes],
        "nodes_featureids": draw.integers(len(nodes), low=0, high=5).tolist(),
        "nodes_modes": [modes[index % 6] if each else "LEAF" for index, each in enumerate(inner)],
        "nodes_values": draw.integers(len(nodes), low=-1, high=2, dtype=float).tolist(),
        "nodes_truenodeids": [(2 * node + 1) * each for (_, node), each in zip(nodes, inner, strict=True)],
        "nodes_falsenodeids": [(2 * node + 2) * each for (_, node), each in zip(nodes, inner, strict=True)],
        "nodes_missing_value_tracks_true": draw.integers(len(nodes), low=0, high=2).tolist(),
        **{
            f"{votes}_{name}": [vote[index] for vote in cast]
            for index, name in enumerate(("treeids", "nodeids", "ids"))
        },
        f"{votes}_weights": numbers(len(cast), low=low / 14, high=1 / 7),
    }


def tree_regressor(targets, **attributes):
    trees = numbered_trees("target", range(targets))
    return ml(
        "TreeEnsembleRegressor", gappy(19, 5), no_gradient=ON_STEPS, version=3, n_targets=targets, **trees | attributes
    )


def tree_classifier(scored, low=-2.0, **attributes):
    return ml(
        "TreeEnsembleClassifier",
        gappy(19, 5),
        no_gradient=ON_STEPS,
        outputs=2,
        **numbered_trees("class", scored, low),
        **attributes,
    )


def tree_ensemble(dtype, **attributes):
    return ml(
        "TreeEnsemble",
        gappy(19, 3, dtype=dtype),
        version=5,
        no_gradient=ON_STEPS,
        n_targets=3,
        tree_roots=[0, 3],
        nodes_featureids=[0, 1, 2, 1, 0],
        nodes_modes=tensor([0, 6, 3, 6, 1], np.uint8),
        nodes_splits=tensor([0, 0, -1, 0, 1], dtype),
        membership_values=tensor([-2, 1, np.nan, 0, 1, 2, np.nan], dtype),
        nodes_missing_value_tracks_true=[1, 0, 0, 1, 0],
        nodes_truenodeids=[1, 0, 2, 4, 4],
        nodes_trueleafs=[0, 1, 1, 0, 1],
        nodes_falsenodeids=[2, 1, 3, 6, 5],
        nodes_falseleafs=[0, 1, 1, 1, 1],
        leaf_targetids=[0, 1, 2, 0, 0, 1, 2],
        leaf_weights=tensor(numbers(7), dtype),
        **attributes,
    )


WORDS = np.array([["b", "é", "", "a"], ["x", "a", "c", "b"], ["", "c", "y", "a"]], object)
CATEGORIES = {"cats_strings": ["a", "b", "é"], "cats_int64s": [3, 2**53 + 1, -1]}
LARGE = np.array([3, 2**53, 2**53 + 1, -1, 0])

SAMPLES = [
    ml("ArrayFeatureExtractor", draw.floats(3, 5, 19), fixed([[18, 0], [4, 4]])),
    ml("ArrayFeatureExtractor", draw.integers(7), np.array([5, 1])),
    ml("ArrayFeatureExtractor", WORDS, fixed(2)),
    ml("Binarizer", draw.floats(3, 19), threshold=0.25),
    ml("Binarizer", LARGE, threshold=float(2**53), expected=[np.array([0, 0, 1, 0, 0])]),
    ml("Binarizer", np.int32([-2, -1, 0]), threshold=-1.5, expected=[np.int32([0, 1, 1])]),
    ml("Binarizer", np.int32([-(2**31), 7]), threshold=-1e20, expected=[np.int32([1, 1])]),
    ml("CategoryMapper", WORDS, default_int64=-7, **CATEGORIES),
    ml("CategoryMapper", LARGE, default_string="other", **CATEGORIES),
    ml("FeatureVectorizer", *(draw.floats(3, n) for n in (2, 5, 4)), inputdimensions=[2, 3, 7]),
    ml("FeatureVectorizer", draw.integers(5), inputdimensions=[5]),
    ml("Imputer", gappy(7, 5), imputed_value_floats=numbers(5), replaced_value_float=np.nan),
    ml("Imputer", draw.floats(0, 5), imputed_value_floats=[0.5]),
    ml("Imputer", LARGE, imputed_value_int64s=[9], replaced_value_int64=2**53 + 1),
    ml("LabelEncoder", WORDS, classes_strings=["c", "a"], default_int64=-4),
    ml("LabelEncoder", np.array([1, 0, 2, -1]), classes_strings=["c", "a"], default_string="other"),
    ml("LabelEncoder", LARGE, version=2, keys_int64s=[2**53 + 1, 0], values_floats=[0.5, 1.5], default_float=7.0),
    ml("LabelEncoder", np.array("b", object), version=2, keys_strings=["a", "b"], values_strings=["x", "y"]),
    ml("LabelEncoder", gappy(3, 19), version=4, keys_floats=[np.nan, 1.0, -0.0], values_strings=["nan", "one", "nil"]),
    ml(
        "LabelEncoder",
        gappy(19, dtype=np.float64),
        version=4,
        keys_tensor=tensor([2, -1], np.float64),
        values_tensor=tensor([5, 2**60 + 1], np.int64),
        default_tensor=tensor([3], np.int64),
    ),
    *(linear("LinearRegressor", draw.floats(7, 5), 3, targets=3, post_transform=each) for each in TRANSFORMS),
    linear("LinearRegressor", draw.floats(5), 1),
    linear("LinearRegressor", draw.floats(7, 5) / 200, 2, targets=2, intercepts=[0.2, 0.8], post_transform="PROBIT"),
    *(
        linear("LinearClassifier", draw.floats(19, 5), 3, classlabels_ints=[7, 2, 4], post_transform=each)
        for each in TRANSFORMS
    ),
    linear("LinearClassifier", draw.integers(7, 5), 2, classlabels_strings=["no", "yes"]),
    *(ml("Normalizer", draw.floats(7, 19), norm=each) for each in ("MAX", "L1", "L2")),
    ml("Normalizer", np.array([[0, 0, 0], [-4, 2, 1], [-3, 0, -1]]), norm="MAX"),
    ml("Normalizer", np.int32([50_000, -70_000, 3]), norm="L1"),
    ml("OneHotEncoder", WORDS, cats_strings=["c", "a", "é"]),
    ml("OneHotEncoder", draw.floats(3, 7), cats_int64s=[1, -1, 0], zeros=0),
    ml("OneHotEncoder", LARGE, cats_int64s=[2**53 + 1, 3]),
    ml("Scaler", draw.floats(7, 19), offset=numbers(19), scale=numbers(19)),
    ml("Scaler", draw.integers(5), offset=[0.5], scale=[1.5]),
    *(svm_classifier(each, [2, 4, 3, 1], classlabels_ints=[7, 2, 4, 9]) for each in ("LINEAR", "POLY", "SIGMOID")),
    svm_classifier("RBF", [3, 4], classlabels_strings=["no", "yes"]),
    svm_classifier("RBF", [3, 4], probabilities=True, classlabels_ints=[3, 5]),
    svm_classifier("RBF", [2, 4, 3, 1], probabilities=True, classlabels_strings=list("abcd")),
    svm_classifier("RBF", [2, 4, 3], classlabels_ints=[0, 1, 2], post_transform="LOGISTIC"),
    ml(
        "SVMClassifier",
        draw.floats(7, 5),
        outputs=2,
        coefficients=numbers(15),
        rho=[0.3],
        kernel_params=[0.0, 0.0, 0.0],
        classlabels_ints=[7, 2, 4],
    ),
    *(
        ml("SVMRegressor", draw.floats(19, 5), rho=[0.2], **attributes)
        for attributes in (
            {"n_supports": 7, "coefficients": numbers(7), **machine("RBF", 7)},
            {"n_supports": 7, "coefficients": numbers(7), "one_class": 1, **machine("POLY", 7)},
            {"n_supports": 0, "coefficients": numbers(5), "kernel_params": [0.0, 0.0, 0.0]},
        )
    ),
    *(tree_regressor(3, aggregate_function=each, base_values=numbers(3)) for each in ("SUM", "AVERAGE", "MIN", "MAX")),
    tree_regressor(1, base_values=[0.5]),
    tree_regressor(1, base_values=[0.25], aggregate_function="AVERAGE", post_transform="PROBIT"),
    *(
        tree_classifier(range(3), classlabels_strings=list("abc"), base_values=[0.1, 0.0, -0.1], post_transform=each)
        for each in TRANSFORMS
    ),
    tree_classifier([0], low=0.0, classlabels_int64s=[0, 1]),
    tree_classifier([0], classlabels_int64s=[0, 1]),
    tree_classifier([0], classlabels_strings=["no", "yes"], base_values=[-0.2], post_transform="LOGISTIC"),
    *(tree_ensemble(np.float32, aggregate_function=each) for each in range(4)),
    tree_ensemble(np.float64, post_transform=3),
    ml("ZipMap", draw.floats(7, 3), classlabels_int64s=[7, 2, 4]),
    ml("ZipMap", draw.floats(2), classlabels_strings=["no", "yes"]),
]
