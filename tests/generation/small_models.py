"""Folders with one-layer decoders in the forms that exporters write. They need no PyTorch."""

import json
import re

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.generation.byte_tokenizer import END, PAD, VOCABULARY_SIZE, write_tokenizer

WIDTH, CONTEXT, SHORT_CONTEXT = 32, 700, 24

_ANGLES = np.arange(CONTEXT)[:, None] * 0.6 ** np.arange(8)
_CONSTANTS = {
    **{f"i{n}": np.array(n) for n in (0, 1, 2, SHORT_CONTEXT)},
    **{f"v{n}": np.array([n]) for n in (0, 1, 2)},
    "lowest": np.float32(-1e9),
    **{f"{f.__name__}{slow}": f(_ANGLES / slow).astype(np.float32) for f in (np.cos, np.sin) for slow in (1, 3)},
}
_SHAPES = {"words": (VOCABULARY_SIZE, WIDTH), "places": (CONTEXT, WIDTH), "head": (WIDTH, VOCABULARY_SIZE)}
_SHAPES |= {"wq": (WIDTH, WIDTH), "wo": (WIDTH, WIDTH), "gain": (WIDTH,), "wk": (WIDTH, 16), "wv": (WIDTH, 16)}
_SHAPES |= {"wq1": (WIDTH, 16), "wo1": (16, WIDTH)}
_random = np.random.default_rng(0)
_CONSTANTS |= {name: _random.standard_normal(shape, np.float32) * 0.4 for name, shape in _SHAPES.items()}

_TOKENS = "int64[batch, n] input_ids"
_LOGITS = f"float[batch, n, {VOCABULARY_SIZE}] logits"
_HEAD = "normal = LayerNormalization(hidden, gain)  logits = MatMul(normal, head)"


def _states(prefix, rows, size=16):
    return ", ".join(f'float[batch, 1, {rows}, {size}] "{prefix}.{kind}"' for kind in ("key", "value"))


def parse(text):
    """A model from the text of its graph, with those of the constants above that it names."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]> decoder {text}')
    named = set(re.findall(r"\w+", text))
    model.graph.initializer.extend(
        numpy_helper.from_array(_CONSTANTS[name], name) for name in _CONSTANTS if name in named
    )
    return model


def write_genai(folder, *, long_rope=False, attributes="", search=None):
    """As GenAI's builder writes it. With `long_rope`, an If chooses the rotary tables by the length, as in Phi-3."""
    tables = "cos = Identity(cos1)  sin = Identity(sin1)"
    if long_rope:
        tables = f"""is_long = Greater(total, i{SHORT_CONTEXT})
            cos, sin = If <then_branch = long () => (c, s) {{ c = Identity(cos3)  s = Identity(sin3) }},
                           else_branch = short () => (c, s) {{ c = Identity(cos1)  s = Identity(sin1) }}> (is_long)"""
    model = parse(f"""
        ({_TOKENS}, int64[batch, total] attention_mask, {_states("past_key_values.0", "past_length", "kv_cache_dim")})
        => ({_LOGITS}, {_states("present.0", "total", "kv_cache_dim")}) {{
            sum = ReduceSum <keepdims = 0> (attention_mask, v1)  last = Sub(sum, v1)  lengths = Cast <to = 6> (last)
            shape = Shape(attention_mask)  total = Gather(shape, i1)  total32 = Cast <to = 6> (total)
            {tables}
            x = Gather(words, input_ids)  q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)
            mixed, "present.0.key", "present.0.value" = com.microsoft.GroupQueryAttention
                <num_heads = 2, kv_num_heads = 1, do_rotary = 1{attributes}>
                (q, k, v, "past_key_values.0.key", "past_key_values.0.value", lengths, total32, cos, sin)
            out = MatMul(mixed, wo)  hidden = Add(x, out)  {_HEAD}
        }}""")
    decoder = {"filename": "model.onnx", "head_size": 16}
    if "sliding_window_cache" in attributes:
        decoder["sliding_window"] = {"window_size": 8}
    settings = {"context_length": CONTEXT, "decoder": decoder, "eos_token_id": END, "vocab_size": VOCABULARY_SIZE}
    search = {"do_sample": False, "max_length": CONTEXT, "temperature": 1.0, "top_k": 50, **(search or {})}
    return _write(folder, {"model": model}, "genai_config.json", {"model": settings, "search": search})


def _attention(name, query, keys, values, mask=""):
    scores = f"{name}_seen = Where({mask}, {name}_scores, lowest)" if mask else f"{name}_seen = Identity({name}_scores)"
    return f"""
        {name}_q = MatMul({query}, wq1)  {name}_q4 = Unsqueeze({name}_q, v1)
        {name}_keys = Transpose <perm = [0, 1, 3, 2]> ("{keys}")  {name}_scores = MatMul({name}_q4, {name}_keys)
        {scores}  {name}_weights = Softmax({name}_seen)  {name}_mixed = MatMul({name}_weights, "{values}")
        {name}_mixed3 = Squeeze({name}_mixed, v1)  {name}_out = MatMul({name}_mixed3, wo1)
        {name} = Add({query}, {name}_out)"""


def _project(source, keys, values):
    return f"""{source}_k = MatMul({source}, wk)  "{keys}" = Unsqueeze({source}_k, v1)
               {source}_v = MatMul({source}, wv)  "{values}" = Unsqueeze({source}_v, v1)"""


def spelled_out(*, has_past=True, has_encoder=False, gives_states=True, is_provable=True, takes_chunks=True):
    """A decoder with its attention in standard operators, as Optimum exports it."""
    own = "0.decoder" if has_encoder else "0"
    past, present = (f"{tense}.{own}" for tense in ("past_key_values", "present"))
    inputs, outputs = [_TOKENS], [_LOGITS, *[_states(present, "total")] * gives_states]
    if has_past:
        inputs.append(_states(past, "past_length"))
        start = f'past_shape = Shape("{past}.key")  start = Gather(past_shape, i2)'
        # An Identity before the Concat hides the pattern.
        copies = "" if is_provable else f'old_key = Identity("{past}.key")  old_value = Identity("{past}.value")'
        append = copies + "".join(
            f' "{present}.{kind}" = Concat <axis = -2> ("{f"{past}.{kind}" if is_provable else f"old_{kind}"}", {kind})'
            for kind in ("key", "value")
        )
    else:
        start, append = "start = Identity(i0)", f'"{present}.key" = Identity(key)  "{present}.value" = Identity(value)'
    cross = "hidden = Identity(own)"
    if has_encoder:
        source = "past_key_values.0.encoder" if has_past else "present.0.encoder"
        cross = _attention("hidden", "own", f"{source}.key", f"{source}.value")
        (inputs if has_past else outputs).append(_states(source, "source_length"))
        if not has_past:
            inputs.append(f"float[batch, source_length, {WIDTH}] encoder_hidden_states")
            cross = _project("encoder_hidden_states", f"{source}.key", f"{source}.value") + cross
    # A square mask broadcasts only for one token, or without a past.
    rows, columns = ("positions", "end") if takes_chunks else ("offsets", "count")
    return parse(f"""({", ".join(inputs)}) => ({", ".join(outputs)}) {{
        {start}  shape = Shape(input_ids)  count = Gather(shape, i1)  end = Add(start, count)
        positions = Range(start, end, i1)  offsets = Range(i0, count, i1)
        rows = Unsqueeze({rows}, v1)  columns = Range(i0, {columns}, i1)  causal = LessOrEqual(columns, rows)
        word = Gather(words, input_ids)  place = Gather(places, positions)  x = Add(word, place)
        {_project("x", "key", "value")}  {append}
        {_attention("own", "x", f"{present}.key", f"{present}.value", "causal")}  {cross}  {_HEAD}
    }}""")


def recurrent():
    """Its state is a running sum, with no row for each token."""
    state = f"float[batch, 1, {WIDTH}]"
    return parse(f"""({_TOKENS}, {state} past_sum) => ({_LOGITS}, {state} present_sum) {{
        x = Gather(words, input_ids)  sums = CumSum(x, i1)  hidden = Add(sums, past_sum)
        added = ReduceSum(x, v1)  present_sum = Add(past_sum, added)  {_HEAD}
    }}""")


def encoder():
    return parse(f"""({_TOKENS}, int64[batch, n] attention_mask) => (float[batch, n, {WIDTH}] last_hidden_state)
        {{ x = Gather(words, input_ids)  mean = ReduceMean(x, v1)  last_hidden_state = Add(x, mean) }}""")


def merged(first, later):
    """Both decoders under one If, as Optimum joins them. The later branch gives dummies for what it lacks."""
    inputs = {each.name: each for each in (*first.graph.input, *later.graph.input)}
    inputs["use_cache_branch"] = helper.make_tensor_value_info("use_cache_branch", onnx.TensorProto.BOOL, [1])
    names = [each.name for each in first.graph.output]
    dummy = numpy_helper.from_array(np.zeros((0, 1, 1, 16), np.float32))
    dummies = [helper.make_node("Constant", [], [name], value=dummy) for name in names[len(later.graph.output) :]]
    branches = {
        key: helper.make_graph([*model.graph.node, *extra], key, [], first.graph.output)
        for key, model, extra in (("then_branch", later, dummies), ("else_branch", first, []))
    }
    weights = {each.name: each for each in (*first.graph.initializer, *later.graph.initializer)}
    node = helper.make_node("If", ["use_cache_branch"], names, **branches)
    graph = helper.make_graph([node], "merged", inputs.values(), first.graph.output, weights.values())
    return helper.make_model(graph, opset_imports=first.opset_import, ir_version=10)


def write_optimum(folder, models, **settings):
    """`models` are by the stems of their files."""
    config = {"architectures": ["SmallForCausalLM"], "max_position_embeddings": CONTEXT, "eos_token_id": END}
    return _write(folder, models, "config.json", config | {"decoder_start_token_id": PAD} | settings)


def write_two_decoders(folder, *, has_encoder, is_merged):
    first, later = (spelled_out(has_past=has_past, has_encoder=has_encoder) for has_past in (False, True))
    models = {"decoder_model": first, "decoder_with_past_model": later}
    models |= {"encoder_model": encoder()} if has_encoder else {}
    return write_optimum(folder, models | ({"decoder_model_merged": merged(first, later)} if is_merged else {}))


def _write(folder, models, name, settings):
    folder.mkdir(parents=True, exist_ok=True)
    for stem, model in models.items():
        onnx.save(model, folder / f"{stem}.onnx")
    (folder / name).write_text(json.dumps(settings))
    write_tokenizer(folder)
    return folder
