"""A module as text, and as a portable artifact for a version of StableHLO."""

import re
import textwrap
from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from fxhlo.lowering.diagnostics import source_of
from fxhlo.transforms.legalizing.search import outside
from fxhlo.transforms.modules import clone
from fxhlo_maps.errors import UnsupportedError
from fxhlo_maps.hlo.builder import new_context, run_passes
from fxhlo_maps.targets import OpSet

LARGEST_SHOWN_CONSTANT = 256
_FUNCTION = re.compile(r"^( *)func\.func .*", re.MULTILINE)
_LONG_RETURN = re.compile(r"^( *)return %[^\"\n]{120,}$", re.MULTILINE)
_PUNCTUATION = re.compile(r'"(?:[^"\\]|\\.)*"|->|, |\(\)|[][(){}<>]')


def text(module: Any, locations: bool = False, elide: bool = False) -> str:
    limit = LARGEST_SHOWN_CONSTANT if elide else None
    asm = module.operation.get_asm(large_elements_limit=limit, enable_debug_info=locations, assume_verified=True)
    return _LONG_RETURN.sub(_wrapped_return, _FUNCTION.sub(_wrapped_signature, asm))


def _wrapped_signature(line: re.Match[str]) -> str:
    """One argument or result on a line, where MLIR puts them all on one."""
    outer, inner, opened = f"\n{line[1]}", f"\n{line[1]}  ", []

    def broken(match: re.Match[str]) -> str:
        token = match[0]
        if token in ("(", "[", "{", "<"):
            opened.append(token)
        elif token in (")", "]", "}", ">"):
            is_end = opened == ["("]
            opened.pop()
            return outer + token if is_end else token
        return token.strip() + inner if opened == ["("] and token in ("(", ", ") else token

    return _PUNCTUATION.sub(broken, line[0])


def _wrapped_return(line: re.Match[str]) -> str:
    return textwrap.fill(line[0], 120, subsequent_indent=f"{line[1]}  ", break_long_words=False, break_on_hyphens=False)


def portable(module: Any, target_version: str | None = None, ops: OpSet | None = None) -> bytes:
    copy = clone(module)
    if target_version is not None:
        _make_older(copy, target_version)
        if ops is not None and (added := outside(ops, copy)):
            needed = f"{added[0].name}{source_of(added[0].location)}"
            raise UnsupportedError(f"in StableHLO {target_version} the module needs {needed}, which the op set lacks")
    run_passes(copy, "strip-debuginfo")  # so that the bytes do not depend on where the model's source lies
    return stablehlo.serialize_portable_artifact(copy, target_version or stablehlo.get_current_version())


def check_version(version: str) -> None:
    oldest, newest = stablehlo.get_minimum_version(), stablehlo.get_current_version()
    is_version = isinstance(version, str) and re.fullmatch(r"[0-9]{1,4}\.[0-9]{1,4}\.[0-9]{1,4}", version)
    if not (is_version and version_number(oldest) <= version_number(version) <= version_number(newest)):
        raise ValueError(f"target_version must be a StableHLO version from {oldest} to {newest}, not {version!r}")


def _make_older(module: Any, version: str) -> None:
    """Write out the ops that this version lacks, where StableHLO knows how, and name any that remains."""
    check_version(version)
    try:
        run_passes(module, f"stablehlo-compatibility-expander{{target={version}}}")
        run_passes(clone(module), f"stablehlo-legalize-to-vhlo,vhlo-to-version{{target={version}}}")
    except ir.MLIRError as error:
        first = error.error_diagnostics[0]
        op = re.search(r"'vhlo\.(\w+?)_v\d+'", first.message)
        culprit = (
            ("an argument or result of @main" if op[1] == "func" else f"stablehlo.{op[1]}") if op else first.message
        )
        raise UnsupportedError(f"StableHLO {version} cannot express {culprit}{source_of(first.location)}") from None


def newest_version() -> str:
    return stablehlo.get_current_version()


def version_number(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")))


def from_portable(artifact: bytes) -> Any:
    return stablehlo.deserialize_portable_artifact(new_context(), artifact)
