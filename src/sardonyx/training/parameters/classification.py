"""Which tensors are weights. The exporter's word comes first; without it, use, name and contents decide."""

from __future__ import annotations

from dataclasses import dataclass

from sardonyx.ir.dtypes import Array
from sardonyx.ir.graph import Graph
from sardonyx.training.parameters import contents
from sardonyx.training.parameters.names import Naming
from sardonyx.training.parameters.separation import Part
from sardonyx.training.parameters.stored import stored_floats
from sardonyx.training.parameters.usage import Role


@dataclass
class ConstantClassifier:
    #: The graph as the file has it.
    graph: Graph
    is_torchscript: bool

    def __post_init__(self) -> None:
        # Some converters write every weight as a Constant node. In other files, those hold literals.
        self._has_initializers = not stored_floats(self.graph).keys().isdisjoint(self.graph.initializers)
        self._initializers = {name for each in self.graph.walk() for name in each.initializers}

    def is_weight(self, part: Part, role: Role) -> bool:
        if part.source.is_parameter is not None:
            return part.source.is_parameter
        if role in (Role.STATISTIC, Role.SETTING) or self._is_literal(part, role):
            return False
        # A new bias may bear the name of other zeros that it was merged with.
        if part.naming == Naming.FIXED and not (role == Role.BIAS and part.is_filled):
            return False
        array = part.array
        if role in (Role.AFFINE, Role.BIAS):
            return not contents.is_blocking(array)
        if role == Role.MATRIX:
            return not _is_fixed_matrix(part)
        if is_fixed_table(array):
            return False
        if role == Role.LOOKUP:
            return True
        is_module_state = self.is_module_state(part)
        if part.naming == Naming.PARAMETER and (is_module_state or role not in (Role.FREQUENCY, Role.OTHER)):
            return True
        if role in (Role.FREQUENCY, Role.STANDARDIZATION) or contents.is_regular(array):
            return False
        if role == Role.SCORE_BIAS and part.is_filled and array.ndim > 1:
            return self.is_torchscript  # That exporter makes a Constant node of a mask that hides nothing.
        return role != Role.OTHER or is_module_state

    def is_module_state(self, part: Part) -> bool:
        """What TorchScript stores under a name is a parameter or a buffer as it was, whichever operator reads it."""
        return self.is_torchscript and part.naming != Naming.GENERATED

    def _is_literal(self, part: Part, role: Role) -> bool:
        """Whether the exporter wrote the tensor itself, as it does the ones and zeros of a norm without parameters."""
        is_neutral = role == Role.AFFINE and part.is_filled and float(part.array.flat[0]) in (0, 1)
        if part.origin not in self._initializers:
            return self._has_initializers and (self.is_torchscript or is_neutral)
        # torch.export never folds, and so never renames, the parameters of a normalization operator.
        return is_neutral and part.naming == Naming.GENERATED and part.origin.startswith("val_")


def is_fixed_table(array: Array) -> bool:
    return contents.is_blocking(array) or contents.is_binary(array) or contents.is_sinusoidal(array)


def _is_fixed_matrix(part: Part) -> bool:
    array = part.array
    if contents.is_sinusoidal(array) or contents.is_fixed_filter(array):
        return True
    # Zeros and ones select or pool. But an identity matrix, or a Dirac kernel, is also a way to begin a weight.
    may_be_initial = part.naming == Naming.PARAMETER or array.size < 16 or array.ndim != 2
    return not may_be_initial and contents.is_binary(array) and array.trace() != array.sum()
