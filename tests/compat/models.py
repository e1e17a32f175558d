"""Small models for comparing the two evaluators, with their feeds."""

import numpy as np

from tests.support import models

X = np.arange(6, dtype=np.float32).reshape(2, 3) - 2


def parse(text, opset=18):
    return models.parse(text, opset)


HEADER = '<domain: "local", opset_import: ["": 18, "local": 1]>'

CHAIN = parse("""
    chain (float[N, 3] x) => (float[N, 2] y) <float[3, 2] w = {1, 2, 3, 4, 5, 6}, float top = {4}> {
        product = MatMul(x, w)
        active = Relu(product)
        size = Shape(active)
        same = Reshape(active, size)
        y = Clip(same, , top)
    }""")

BRANCH = parse("""
    branch (float[N, 3] x, bool flag) => (float[N, 3] y) {
        doubled = Add(x, x)
        y = If(flag) <
            then_branch = yes () => (float[N, 3] a) <float one = {1}> { a = Add(doubled, one) },
            else_branch = no () => (float[N, 3] b) { b = Neg(x) }>
    }""")

LOOP = parse("""
    loop (float[N, 3] x, int64 trips, bool go) => (float[N, 3] y) {
        y = Loop(trips, go, x) <body = step (int64 i, bool on, float[N, 3] total) => (bool still, float[N, 3] next) {
            still = Identity(on)
            next = Add(total, x)
        }>
    }""")

SCAN = parse("""
    scan (float[3] start, float[N, 3] x) => (float[3] y, float[N, 3] partial) {
        y, partial = Scan(start, x) <num_scan_inputs = 1, body = step (float[3] total, float[3] row)
                => (float[3] next, float[3] out) {
            next = Add(total, row)
            out = Neg(next)
        }>
    }""")

SEQUENCES = parse("""
    sequences (float[N, 3] x) => (float[M, 3] y) {
        pair = SequenceConstruct(x, x)
        mapped = SequenceMap(pair) <body = each (float[N, 3] item) => (float[N, 3] out) { out = Neg(item) }>
        y = ConcatFromSequence <axis = 0> (mapped)
    }""")

FUNCTIONS = parse(f"""
    functions (float[N, 3] x, bool flag) => (float[N, 3] y) {{
        a = local.Outer <amount = 2.0> (x, flag)
        y = local.Outer <amount = -0.5> (a, flag)
    }}
    {HEADER}
    Shift <by> (x, flag) => (y) {{
        y = If(flag) <
            then_branch = yes () => (float[N, 3] a) {{
                step = Constant <value_float: float = @by> ()
                a = Add(x, step)
            }},
            else_branch = no () => (float[N, 3] b) {{ b = Identity(x) }}>
    }}
    {HEADER}
    Outer <amount> (x, flag) => (y) {{ y = local.Shift <by: float = @amount> (x, flag) }}""")

CASES = {
    "chain": (CHAIN, {"x": X}),
    "empty": (parse("g (float[N, 3] x) => (float[N, 3] y) { y = Abs(x) }"), {"x": X[:0]}),
    "then": (BRANCH, {"x": X, "flag": np.array(True)}),
    "else": (BRANCH, {"x": X, "flag": np.array(False)}),
    "loop": (LOOP, {"x": X, "trips": np.array(2), "go": np.array(True)}),
    "scan": (SCAN, {"start": X[0], "x": X}),
    "sequences": (SEQUENCES, {"x": X}),
    "functions": (FUNCTIONS, {"x": X, "flag": np.array(True)}),
}
