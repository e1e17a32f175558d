"""From a model's file to the network that is trained, and the template that it is exported into."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from sardonyx.errors import ModelError
from sardonyx.formats.load import check_names, path_of, read_proto
from sardonyx.formats.source_files import check_unchanged
from sardonyx.formats.tensors import TensorReader
from sardonyx.ir.graph import Graph
from sardonyx.limits import Limits
from sardonyx.ops.operator import Operator
from sardonyx.training.adaptation import Adaptation
from sardonyx.training.data.description import Description
from sardonyx.training.data.metadata import stored_classes
from sardonyx.training.decoder import Decoder, has_cache
from sardonyx.training.export import Template
from sardonyx.training.losses import NAMES, LossSource
from sardonyx.training.losses.base import Loss
from sardonyx.training.losses.next_token import NextToken
from sardonyx.training.network import Inheritance, Network
from sardonyx.training.origin import Origin
from sardonyx.training.parameters import selection
from sardonyx.training.parameters.recovery import recover
from sardonyx.training.parameters.stored import stored_tensors
from sardonyx.training.rates import body_share, marked_as_new
from sardonyx.transforms.autodiff.loading import load_checked
from sardonyx.transforms.inference import Inference
from sardonyx.transforms.lora import LoRA


class Assembly(NamedTuple):
    network: Network
    #: Makes the network again, with what a version 1 checkpoint changed in it.
    network_with: Callable[[Inheritance], Network]
    loss: Loss
    template: Template
    description: Description
    #: See `rates.body_share`.
    body_share: float | None


def assemble(
    origin: Origin,
    loss: LossSource,
    find_loss: Callable[[LossSource], Loss],
    output: str | None,
    patterns: selection.Patterns,
    *,
    lora: LoRA | None,
    seed: int,
    dropout: bool,
    update_statistics: bool,
    needs_default_rates: bool,
    new_ops: Iterable[type[Operator]],
    limits: Limits | None,
) -> Assembly:
    """The arguments are `Trainer`'s. Once this returns, only the network holds the weights that are trained."""
    loaded, registry = load_checked(origin.model, new_ops, limits)
    graph, inference = loaded.graph, Inference(registry)
    loss, output = _loss_and_output(graph, loss, output)
    criterion = find_loss(loss)
    proto = read_proto(origin.model)
    parameters = recover(graph, proto, inference, output, marked_as_new(loaded.metadata))
    is_decoder = isinstance(criterion, NextToken) or bool(lora and has_cache(parameters.graph))
    decoder, adapters = Decoder(parameters.graph, origin.head_size) if is_decoder else None, None
    if lora:
        patterns = [*parameters.new, *(patterns or ())]
        in_full = selection.choose(parameters, patterns)
        adapters = Adaptation(lora, parameters, graph, in_full, has_vocabulary=is_decoder)
        parameters, names = adapters.added_to(parameters.with_packable(in_full), seed)
        patterns = [*patterns, *names]
    new_network = partial(
        Network, adapters=adapters, decoder=decoder, dropout=dropout, update_statistics=update_statistics
    )
    network = new_network(parameters, inference, patterns, Inheritance())
    share = body_share(network) if needs_default_rates else None

    # Every checkpoint holds these, so their first values are never needed again.
    released = set(selection.evident(parameters, patterns))
    reader = TensorReader(path_of(origin.model))
    template = Template(proto, reader, stored_tensors(graph), parameters, {*released, *parameters.packable})
    template.check_replaceable(
        {*network.weights, *network.statistics, *network.views, *(adapters.mergeable if adapters else ())}
    )
    check_unchanged(loaded.files)
    network.parameters = parameters = parameters.without_values(released)

    if patterns is None and not any(weight.is_matrix for weight in parameters.weights.values()):
        advice = selection.advice(parameters.graph)
        message = f"the model has no trainable matrices, so only its gains and biases will learn. {advice}"
        warnings.warn(message, stacklevel=3)
    # Class names are those of the first output.
    is_first, shape = output in graph.outputs[:1], network.output_type.shape or ()
    width = shape[1] if is_first and len(shape) == 2 and isinstance(shape[1], int) else None
    description = Description(stored_classes(loaded.metadata), width)
    network_with = partial(new_network, parameters, inference, patterns)
    return Assembly(network, network_with, criterion, template, description, share)


def _loss_and_output(graph: Graph, loss: LossSource, output: str | None) -> tuple[LossSource, str]:
    """A loss that names a value of the model is no loss, with that value as the output."""
    if isinstance(loss, str) and loss not in NAMES and loss in graph.defined:
        return None, loss
    if output is None and not graph.outputs:
        raise ModelError("the model has no outputs")
    output = graph.outputs[0] if output is None else output
    check_names(graph, [output])
    return loss, output
