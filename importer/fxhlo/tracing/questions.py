"""Answers the questions that a model asks about its data: each way in turn, or else as in the example."""

import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from traceback import walk_tb
from types import FrameType
from typing import Any

import sympy
import torch

from fxhlo.adapters import autograd, tracing
from fxhlo.capture import locations
from fxhlo.tracing import syntax
from fxhlo.tracing.joining import RESULT
from fxhlo.tracing.paths import Paths
from fxhlo.tracing.plan import Site
from fxhlo.tracing.regions import Region
from fxhlo.tracing.tape import Varies
from fxhlo_maps.errors import UnsupportedError
from fxhlo_maps.hlo import sizes
from fxhlo_maps.rules.control.paths import expect


class Questions(Paths):
    def call(self, site: Site, function: Callable[[], Any], *surroundings: Any) -> Any:
        """With the paths through it joined where it returns."""
        if self.plan.is_single:
            return function()
        region = Region(self, site, {RESULT: None}, surroundings, sys._getframe())
        while region.again():
            with region:
                region.variables[RESULT] = function()
        return region.variables[RESULT]

    def decide(self, condition: torch.Tensor, region: Region | None = None) -> bool:
        """The truth of a tensor of one element, on the path that is being followed."""
        if condition.dtype != torch.bool or condition.dim():
            condition = condition.detach().reshape(()).ne(0)
        recorder = self.recorder
        if recorder.is_fixed(condition):
            return recorder.once("fixed", lambda: recorder.constant(recorder.reference(condition)))
        if region := self.forking(region):
            return region.fork(condition)
        return recorder.once("pin", functools.partial(self._pin, condition))

    def forking(self, region: Region | None = None) -> Region | None:
        if self.plan.is_single or self.recorder.is_inside or not self.regions:
            return None
        region = region or self._innermost()
        return None if region.site in self.plan.pinned else region

    def _innermost(self) -> Region:
        """The smallest piece of code around this point at whose end the paths may join."""
        region, sites = self.regions[-1], list[Site]()
        for frame, site in _sites_within(region):
            if site == region.site and (frame is region.frame or site.kind == "module"):
                break
            if site not in self.plan.sites and site not in self.plan.dropped and site not in sites:
                sites.append(site)
        if sites:
            self.plan.around |= itertools.pairwise(sites)
            self.plan.add(sites[0])
        return region

    def answer(self, question: sympy.Basic, ask: Callable[[], Any]) -> Any:
        """For Python's or torch's need of a symbol's value."""
        if not self.facts.from_data(question):
            return self._answer_about_sizes(question, ask)
        if not self.recorder.gives_answers:
            return ask()
        # Code that is run again knows more than it did, and has to ask all the same.
        if not self.recorder.comes_next(question) and (known := _if_known(ask)) is not None:
            return known
        self.recorder.once(question, lambda: None)
        is_truth, is_fixed = not isinstance(question, sympy.Expr), self.recorder.varies(question) == Varies.NEVER
        if not (is_truth or is_fixed):
            self.keep_symbolic()
        if is_truth and not is_fixed and (region := self.forking()):
            answer = region.fork(self.numbers.to_tensor(self.recorder.tracer.sandbox.number(question)))
        else:
            answer = self.recorder.once("pin", functools.partial(self._pin, question))
        if all(symbol.is_integer for symbol in question.free_symbols):  # a float may be NaN, of which nothing holds
            self.facts.learn((question if answer else ~question) if is_truth else sympy.Eq(question, answer))
        return sympy.sympify(answer)

    def _answer_about_sizes(self, question: sympy.Basic, ask: Callable[[], Any]) -> Any:
        if isinstance(question, sympy.Expr) and question.free_symbols:
            self.keep_symbolic()
        sandbox = self.recorder.tracer.sandbox
        before, answer = sandbox.guard_count(), ask()
        if sandbox.guard_count() > before:
            self.lines |= dict.fromkeys(sandbox.guards()[before:], locations.users_line())
            is_shape_check = self.recorder.is_inside and not isinstance(question, sympy.Expr)
            self.needed_by_ops.update(sandbox.guards()[before:] if is_shape_check else ())
        return answer

    def keep_symbolic(self, error: Exception | None = None) -> None:
        """If it is `int`, `len` or their kin that asks, or has failed, have the model call one that takes symbols."""
        frames = [] if self.recorder.is_inside else locations.traced_frames()
        places = [*walk_tb(error.__traceback__)][::-1] if error else [(each, each.f_lineno) for each in frames]
        place = next((each for each in places if locations.is_users_file(each[0].f_code.co_filename)), None)
        if place and (site := syntax.conversion_at(*place)) and site not in self.plan.sites | self.plan.dropped:
            self.plan.with_numbers.add(site)
            self.plan.add(site)

    def _pin(self, question: torch.Tensor | sympy.Basic) -> Any:
        """The example's answer, which each call is then checked against."""
        recorder, line = self.recorder, locations.users_line()
        is_tensor, varies = isinstance(question, torch.Tensor), recorder.varies(question)
        if varies == Varies.NEVER and not is_tensor:
            return self.constants.number(question)
        if isinstance(question, sympy.Expr):
            recorder.tables.need(question)
        for symbol in sizes.symbols_in(question) & self.numbers.sites.keys():
            self.plan.drop(self.numbers.sites[symbol])
        if recorder.loop:
            self.plan.drop(recorder.loop)
        if varies == Varies.AT_RANDOM:
            raise UnsupportedError(
                "Python needs a value that follows from random numbers, and the paths that depend on it do not join "
                "again. Use torch.where, or keep the number a tensor"
            )
        if isinstance(question, sympy.Expr) and not question.is_integer:
            raise UnsupportedError("Python needs the value of a float that comes from data. Keep it a tensor")
        if not self.oracle.takes(recorder.when):
            raise UnsupportedError("the example does not take this path, so it cannot tell this value")
        answer = self.oracle.item(recorder.reference(question)) if is_tensor else self.oracle.number(question)
        holds = (question, answer) if isinstance(answer, bool) else (sympy.Eq(question, answer), True)
        recorder.emit(expect, *holds, self.untraced_message(line))
        return answer


def _if_known(ask: Callable[[], Any]) -> Any:
    try:
        return ask()
    except tracing.GuardOnDataDependentSymNode:
        return None


def _sites_within(region: Region) -> Iterator[tuple[FrameType, Site]]:
    for frame in locations.traced_frames():
        yield from ((frame, site) for site in _sites_around(frame))
        if frame is region.frame:
            break


def _sites_around(frame: FrameType) -> Iterator[Site]:
    if frame.f_code is autograd.MODULE_CALL:
        if not isinstance(module := frame.f_locals["self"], torch.jit.ScriptModule):  # whose class has no `forward`
            yield Site("module", type(module))
    elif locations.is_users_file(frame.f_code.co_filename):
        yield from syntax.sites_at(frame)
