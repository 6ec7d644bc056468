"""The calling convention of `@main`. Only this package asks what role a slot has.

    arguments: what is stored (weights, then the random state), what the caller gives, the sizes that follow from it
    results:   outputs, updates of arguments, sizes measured from data, the status

Slots go by position. A name is unique only among the stored arguments, among the inputs, or among the outputs.
"""

from fxhlo.signature.input_rules import InputRules
from fxhlo.signature.signature import Signature
from fxhlo.signature.slots import Role, Sizes, Slot, size_symbol
from fxhlo.signature.structure import Structure

__all__ = ["InputRules", "Role", "Signature", "Sizes", "Slot", "Structure", "size_symbol"]
