"""Cuts a model into blocks, from its structure or from the user's lists."""

import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import groupby

from torch import nn

from deca_ds.algorithm.pieces import Piece
from deca_ds.config import DecaConfig
from deca_ds.errors import ConfigError

LAYERS_PER_BLOCK = 2
#: Below this many elements a block's state (1 GiB) is not worth extra blocks, each with its own backward pass.
SMALL_BLOCK = 2**26
#: A run that cannot give each block this many steps gets larger blocks.
FEWEST_STEPS = 4


@dataclass(frozen=True)
class Block:
    pieces: tuple[Piece, ...]

    @property
    def size(self) -> int:
        return sum(piece.size for piece in self.pieces)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(piece.name for piece in self.pieces)

    @property
    def name(self) -> str:
        """For people: `layers.0 to layers.1` is shortened to `layers.0-1`."""
        first, last = self.pieces[0], self.pieces[-1]
        if first == last:
            return first.name + (f"[{first.offset}::{first.stride}]" if first.stride > 1 else "")
        start, end = _stem(first.name), _stem(last.name)
        if start == end:
            return start
        stack, _, index = end.rpartition(".")
        return f"{start}-{index}" if stack == start.rpartition(".")[0] else f"{start}-{end}"


def _stem(name: str) -> str:
    """A parameter's numbered layer, or else its module."""
    numbered = re.match(r"(.+?\.\d+)\.", name)
    return numbered[1] if numbered else name.rpartition(".")[0] or name


def find_layers(model: nn.Module, prefix: str = "") -> Iterator[str]:
    """Names of the model's repeated layers: the members of its outermost module lists."""
    for name, child in model.named_children():
        if _is_layer(child, model):
            yield prefix + name
        else:
            yield from find_layers(child, f"{prefix}{name}.")


def _is_layer(child: nn.Module, parent: nn.Module) -> bool:
    if isinstance(child, nn.ModuleList):
        return False
    if isinstance(parent, nn.Sequential):
        # Sequential(embedding, encoder, head) is no stack of layers, but its encoder holds one.
        alike = sum(type(other) is type(child) for other in parent)
        return alike > 1 or not any(isinstance(part, nn.ModuleList) for part in child.modules())
    return isinstance(parent, nn.ModuleList)


def enclosing(name: str, modules: Collection[str]) -> str | None:
    """The innermost of `modules` that contains the parameter or module `name`."""
    while name:
        name = name.rpartition(".")[0]
        if name in modules:
            return name
    return None


def plan_blocks(
    model: nn.Module, shapes: Mapping[str, tuple[int, ...]], config: DecaConfig, capacity: int | None = None
) -> list[Block]:
    """Put each element of the parameters in `shapes` (the trainable ones, in model order) in one block.

    `capacity` is the largest block that fits the device; it holds where `max_block_size` is not given.
    """
    layers_per_block, max_block_size, own = config.layers_per_block, config.max_block_size, config.blocks
    pieces = [Piece(name, shape) for name, shape in shapes.items() if math.prod(shape)]
    if not pieces:
        raise ConfigError("the model has no trainable parameters; unfreeze those that should be trained")
    if own is not None:
        return [block for group in _match(model, pieces, own) for block in _split(group, max_block_size)]

    layers = set(find_layers(model))
    units = [(layer, list(group)) for layer, group in groupby(pieces, lambda p: enclosing(p.name, layers))]
    layer_size = max((_size(group) for layer, group in units if layer), default=0)
    # Fused experts have a row each, which is never cut.
    limit = max_block_size or max(capacity or _size(pieces), *(piece.width for piece in pieces))
    fitting = max(1, limit // max(1, layer_size))

    def plan(count: int) -> list[Block]:
        # Unless told otherwise, an embedding may be as large as a block of layers, so as not to set the peak.
        cap = max_block_size or min(limit, max(count * layer_size, SMALL_BLOCK))
        return [block for group in _join(units, count, layer_size, cap) for block in _split(group, cap)]

    count = layers_per_block or min(LAYERS_PER_BLOCK, fitting)
    blocks = plan(count)
    if layers_per_block is None and config.total_steps:
        fewest = min(FEWEST_STEPS, config.inner_steps or FEWEST_STEPS)
        while len(blocks) * fewest > config.total_steps and count < min(fitting, len(layers)):
            count += 1
            blocks = plan(count)
    return blocks


def _size(pieces: Sequence[Piece]) -> int:
    return sum(piece.size for piece in pieces)


def _join(
    units: list[tuple[str | None, list[Piece]]], count: int, layer_size: int, cap: int
) -> list[list[Piece]]:
    """Group the layers of each stack by `count`; a lone norm between or after them joins the block before."""
    groups: list[list[Piece]] = []
    for stack, members in groupby(units, lambda unit: unit[0] and unit[0].rpartition(".")[0]):
        run = [pieces for _, pieces in members]
        slight = stack is None and _size(run[0]) * 8 <= layer_size
        if slight and groups and _size(groups[-1] + run[0]) <= cap + cap // 100:
            groups[-1] += run[0]
        else:
            groups += [
                [p for pieces in run[i : i + count] for p in pieces] for i in range(0, len(run), count)
            ]
    return groups


def _split(pieces: list[Piece], cap: int | None) -> list[Block]:
    """Cut a group that passes `cap` (by over 1%: a norm's weight is no reason for one more block)."""
    if cap is None:
        return [Block(tuple(pieces))]
    cap += cap // 100
    groups: list[list[Piece]] = [[]]
    for whole in pieces:
        if whole.width > cap:
            raise ConfigError(
                f"one row of {whole.name} has {whole.width} elements, more than a block may; raise 'max_block_size'"
            )
        stride = math.ceil(whole.size // whole.width / (cap // whole.width))
        for piece in (whole._replace(stride=stride, offset=offset) for offset in range(stride)):
            if piece.offset or _size([*groups[-1], piece]) > cap:
                groups.append([])
            groups[-1].append(piece)
    return [Block(tuple(group)) for group in groups if group]


def matching(model: nn.Module, pattern: str, setting: str) -> list[str]:
    """The parameters that a user's pattern names, or whose module it names. A tied weight has several names."""
    first_names = {parameter: name for name, parameter in model.named_parameters()}
    found = [
        first_names[parameter]
        for alias, parameter in model.named_parameters(remove_duplicate=False)
        if fnmatchcase(alias, pattern) or fnmatchcase(alias, f"{pattern}.*")
    ]
    if not found:
        example = [*first_names.values()][len(first_names) // 2]
        raise ConfigError(f"'{setting}': '{pattern}' matches no parameter; names look like '{example}'")
    return found


def _match(model: nn.Module, pieces: list[Piece], own: Sequence[Sequence[str]]) -> list[list[Piece]]:
    homes: dict[str, int] = {}
    for index, patterns in enumerate(own):
        for pattern in patterns:
            for name in matching(model, pattern, "blocks"):
                if homes.setdefault(name, index) != index:
                    raise ConfigError(
                        f"'blocks': {name} is in blocks {homes[name]} and {index}; keep it in one"
                    )
    if missing := [piece.name for piece in pieces if piece.name not in homes]:
        raise ConfigError(
            f"'blocks' leaves out {len(missing)} trainable parameters, such as {missing[0]}; list or freeze them"
        )
    groups = [[piece for piece in pieces if homes[piece.name] == index] for index in range(len(own))]
    return [group for group in groups if group]
