"""Finds the layers whose `weight` other modules read, where they could call the layer.

It follows each module's source code, with the real modules in place of the names. A read that it
misses still gets the right values, slowly: see `PackedModule.weight`.
"""

import ast
import dis
import inspect
import re
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import pairwise
from operator import eq, gt, ne
from types import CodeType, FunctionType
from typing import Any

from torch import nn

# Methods that set a model up, and do not run it.
_SET_UP = re.compile(r"init|reset|(^|_)tie|resize|prune|weight_norm|^_?(set|load)_|extra_repr")
# Quantizing turns off the fast paths in which these read weights.
_GUARDED = (nn.TransformerEncoder, nn.TransformerEncoderLayer)
_COMPARISONS: dict[type, Any] = {ast.Gt: gt, ast.Eq: eq, ast.NotEq: ne}
_MOST_NESTED_CALLS = 3
Scope = dict[str, set[nn.Module]]
"""The modules that each local name may stand for."""


def weight_readers(model: nn.Module) -> dict[nn.Module, str]:
    """For each module whose weight is read from outside it, a function that does so."""
    found: dict[nn.Module, str] = {}
    for module in model.modules():
        is_adapter = hasattr(module, "adapter_layer_names")  # It reads its base only to merge.
        if module._modules and not is_adapter and not isinstance(module, _GUARDED):
            kind: Any = type(module)
            for method in _methods(kind):
                code = method.__code__
                for read in _reads(method, {code.co_varnames[0]: {module}}, _MOST_NESTED_CALLS):
                    if read is not module:
                        found.setdefault(getattr(read, "base_layer", read), method.__qualname__)
    return found


@cache
def _methods(kind: Any) -> list[FunctionType]:
    owners = (
        each
        for each in kind.__mro__
        if issubclass(each, nn.Module) and each.__name__ not in ("Module", "PreTrainedModel")
    )
    members = (
        inspect.unwrap(member.fget if isinstance(member, property) else member)  # type: ignore[arg-type]
        for owner in owners
        for name, member in vars(owner).items()
        if isinstance(member, FunctionType | property) and not _SET_UP.search(name)
    )
    return [
        each
        for each in members
        if isinstance(each, FunctionType)
        and each.__code__.co_argcount
        and _may_read(each, _MOST_NESTED_CALLS)
    ]


def _code_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_in(constant)


def _helper(function: FunctionType, name: str) -> FunctionType | None:
    found = function.__globals__.get(name)
    return inspect.unwrap(found) if isinstance(found, FunctionType) else None


@cache
def _may_read(function: FunctionType, depth: int) -> bool:
    names = {name for code in _code_in(function.__code__) for name in code.co_names}
    helpers = filter(None, (_helper(function, name) for name in names if depth))
    return bool(names & {"weight", "parameters"}) or any(
        _may_read(each, depth - 1) for each in helpers
    )


@cache
def _parsed(code: CodeType) -> ast.AST | None:
    try:
        return ast.parse(textwrap.dedent(inspect.getsource(code)))
    except (OSError, SyntaxError):
        return None


def _reads(function: FunctionType, scope: Scope, depth: int) -> Iterator[nn.Module]:
    if (tree := _parsed(function.__code__)) is None:
        yield from _reads_by_name(function.__code__, scope)
        return
    for node in _live_nodes(tree, dict(scope)):
        match node:
            case ast.Assign([target], value) | ast.For(target, value):
                _bind(target, value, scope, isinstance(node, ast.For))
            case ast.NamedExpr(target, value):
                _bind(target, value, scope, False)
            case ast.ListComp(_, loops) | ast.GeneratorExp(_, loops):
                for loop in loops:
                    _bind(loop.target, loop.iter, scope, True)
            case ast.Attribute(owner, "weight", ast.Load()):
                yield from _modules(owner, scope)
            case ast.Call(ast.Name("next"), [ast.Call(ast.Attribute(owner, "parameters")), *_]):
                for module in _modules(owner, scope):
                    yield from _with_the_only_parameters(module)
            case ast.Call(ast.Name(name), values, keywords) if depth:
                if (helper := _helper(function, name)) and _may_read(helper, depth - 1):
                    given = dict(zip(helper.__code__.co_varnames, values, strict=False))
                    given |= {each.arg: each.value for each in keywords if each.arg}
                    inner = {key: _modules(value, scope) for key, value in given.items()}
                    yield from _reads(helper, inner, depth - 1)


def _with_the_only_parameters(module: nn.Module) -> list[nn.Module]:
    """The first layer, if quantizing them all would leave `module` with no parameter."""
    holders = [each for each in module.modules() if any(True for _ in each.parameters(False))]
    is_emptied = all(isinstance(each, nn.Linear) and each.bias is None for each in holders)
    return holders[:1] if is_emptied else []


def _reads_by_name(code: CodeType, scope: Scope) -> Iterator[nn.Module]:
    """For code with no source, as at a prompt: each descendant whose name precedes `.weight`."""
    for each in _code_in(code):
        for first, second in pairwise(dis.get_instructions(each)):
            if (first.opname, second.opname, second.argval) == ("LOAD_ATTR", "LOAD_ATTR", "weight"):
                for owner in set().union(*scope.values()):
                    for path, module in owner.named_modules():
                        if path.rpartition(".")[2] == first.argval:
                            yield module


def _live_nodes(node: ast.AST, scope: Scope) -> Iterator[ast.AST]:
    """In the source's order, without the branches that a module's settings rule out."""
    yield node
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.If) and (truth := _truth(node.test, scope)) is not None:
        children = [node.test, *(node.body if truth else node.orelse)]
    for child in children:
        yield from _live_nodes(child, scope)


def _truth(test: ast.expr, scope: Scope) -> bool | None:
    """What a condition gives in inference, or None if that depends on the call."""
    match test:
        case ast.BoolOp(operator, values):
            parts, decisive = [_truth(each, scope) for each in values], type(operator) is ast.Or
            return decisive if decisive in parts else None if None in parts else not decisive
        case ast.UnaryOp(ast.Not(), operand):
            return None if (truth := _truth(operand, scope)) is None else not truth
        case ast.Attribute(_, "training"):
            return False
        case ast.Compare(left, [comparison], [ast.Constant(limit)]):
            value, compare = _setting(left, scope), _COMPARISONS.get(type(comparison))
            return compare(value, limit) if compare and type(value) is type(limit) else None
    return value if isinstance(value := _setting(test, scope), bool) else None


def _setting(node: ast.expr, scope: Scope) -> Any:
    """The value of `self.name` or `self.config.name`."""
    match node:
        case ast.Name(name) if len(scope.get(name, ())) == 1:
            return next(iter(scope[name]))
        case ast.Attribute(owner, name):
            return getattr(_setting(owner, scope), "__dict__", {}).get(name)
    return None


def _bind(target: ast.expr, value: ast.expr, scope: Scope, is_loop: bool) -> None:
    """Each name in `target` may stand for any module that `value` gives."""
    modules = _elements(value, scope) if is_loop else _modules(value, scope)
    for name in getattr(target, "elts", [target]):
        if isinstance(name, ast.Name):
            scope[name.id] = scope.get(name.id, set()) | modules
        elif isinstance(name, ast.Tuple):
            _bind(name, value, scope, is_loop)


def _elements(node: ast.expr, scope: Scope) -> set[nn.Module]:
    match node:
        case ast.Tuple() | ast.List():
            return _modules(node, scope)
        case ast.Call(ast.Name(), values):  # As enumerate or zip.
            return set().union(*(_elements(each, scope) for each in values))
        case ast.Call(ast.Attribute(owner)) | ast.Subscript(owner, ast.Slice()):
            node = owner
    return {child for each in _modules(node, scope) for child in each.children()}


def _modules(node: ast.expr, scope: Scope) -> set[nn.Module]:
    match node:
        case ast.Name(name):
            return scope.get(name, set())
        case ast.Attribute(owner, name) | ast.Call(
            ast.Name("getattr"), [owner, ast.Constant(str(name)), *_]
        ):
            return {each._modules.get(name) for each in _modules(owner, scope)} - {None}  # type: ignore[return-value]
        case ast.Subscript(owner, index):
            with suppress(ValueError, LookupError, TypeError):
                return {each[ast.literal_eval(index)] for each in _modules(owner, scope)}  # type: ignore[index]
            return _elements(owner, scope)
        case ast.Tuple(values) | ast.List(values):
            return set().union(*(_modules(each, scope) for each in values))
        case ast.IfExp(_, first, second):
            return _modules(first, scope) | _modules(second, scope)
    return set()
