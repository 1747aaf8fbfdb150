"""A tiny language model with awkward sizes, its data, and one loop that trains it through any interface."""

import gc

import torch
import torch.distributed as dist
from torch import nn

import deca_ds
from tests import reference

VOCABULARY, SEEN, WIDTH = 23, 19, 7
ALL = slice(None)
SETTINGS = {"lr": 1e-2, "eps": 1e-6, "inner_steps": 3, "layers_per_block": 2, "epsilon": "off"}
#: Gossip with every saving of traffic that it has.
THRIFTY = {
    "compression": "int2",
    "closing_compression": "int4",
    "gossip_every": 2,
    "stagger": True,
    "signal": "none",
}


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 11), nn.Linear(11, WIDTH)
        # One element: all ranks but the first hold an empty shard of it.
        self.gain = nn.Parameter(torch.ones(1))

    def forward(self, hidden):
        return hidden + self.gain * self.down(self.up(self.norm(hidden)).tanh())


class Toy(nn.Module):
    def __init__(self, tied):
        super().__init__()
        self.table = nn.Embedding(VOCABULARY, WIDTH)
        self.body = nn.ModuleList(Layer() for _ in range(3))
        self.out = nn.Linear(WIDTH, VOCABULARY, bias=False)
        if tied:
            self.out.weight = self.table.weight

    def forward(self, tokens):
        hidden = self.table(tokens)
        for layer in self.body:
            hidden = layer(hidden)
        return nn.functional.cross_entropy(self.out(hidden).float(), (tokens * 5 + 3) % VOCABULARY)


def toy(tied=False, dtype=torch.float32):
    torch.manual_seed(0)
    return Toy(tied).to(dtype)


def batch(client, step):
    """Twelve tokens, from a range that depends on the client. The last few of the vocabulary never occur."""
    generator = torch.Generator().manual_seed(1000 * client + step)
    return (torch.randint(12, (12,), generator=generator) + 4 * client) % SEEN


def loss_of(model, client, step):
    return model(batch(client, step))


def blocks(model, table_parts=1):
    """The blocks that two layers a block should give, written out by hand."""
    names = [name for name, _ in model.named_parameters()]
    prefixes = [("body.0", "body.1"), ("body.2",), ("out",)]
    found = [{"table.weight": slice(part, None, table_parts)} for part in range(table_parts)]
    found += [{name: ALL for name in names if name.startswith(prefix)} for prefix in prefixes]
    return [block for block in found if block]


def group_of(name):
    return (0.5, 0.0) if name.endswith(("bias", "1.up.weight")) else (1, 0.1)


def groups(model, lr):
    chosen = {}
    for name, parameter in model.named_parameters():
        chosen.setdefault(group_of(name), []).append(parameter)
    return [
        {"params": members, "lr": lr * factor, "weight_decay": decay}
        for (factor, decay), members in chosen.items()
    ]


def expected(
    model, clients, steps, *, rule="exact", parts=1, settings=SETTINGS, graph=reference.ring, **options
):
    rates = {key: settings[key] for key in ("lr", "eps", "inner_steps")}
    weights = graph(clients)
    return reference.train(
        model, loss_of, blocks(model, parts), weights, steps=steps, rule=rule, **rates, **options
    )


def start(clients, shards=None, transport="torch"):
    """`init_distributed` without the hooks for users' scripts, which have tests of their own."""
    from deca_ds.integrations.startup import prepare_deepspeed
    from deca_ds.world import join

    world = join(clients, shards, transport)
    prepare_deepspeed()
    return world


class Client:
    """One rank of a client. `sharding` is "plain", "fsdp2", or a ZeRO stage."""

    def __init__(
        self, model, sharding, *, accumulation=1, grouped=False, config=None, world=None, **settings
    ):
        self.model, self.accumulation, self.engine = model, accumulation, None
        settings = SETTINGS | settings
        self.world = world or deca_ds.current_world()
        if sharding == "fsdp2":
            shard(model)
        parameters = groups(model, settings["lr"]) if grouped else None
        if isinstance(sharding, int):
            self.engine = engine(model, sharding, settings, parameters, accumulation, config or {})
            self.optimizer = self.engine.optimizer.deca
        else:
            self.optimizer = deca_ds.DECA(model, parameters, world=self.world, **settings)

    def train(self, steps, loss_scale=lambda step: 1):
        for _ in range(steps):
            step = self.optimizer.steps
            mine = batch(self.world.client, step).chunk(self.world.shards)[self.world.shard]
            for tokens in mine.to(self.optimizer.shards.device).chunk(self.accumulation):
                if self.engine:
                    self.engine.backward(self.engine(tokens) * loss_scale(step))
                    self.engine.step()
                else:
                    (self.model(tokens) * loss_scale(step) / self.accumulation).backward()
            if not self.engine:
                self.optimizer.step()
                self.optimizer.zero_grad()
        return self

    def weights(self):
        self.optimizer.settle()
        return {
            name: self.optimizer.shards.full(name).cpu().clone() for name in self.optimizer.shards.parameters
        }


def shard(model, layers=None, **options):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.device_mesh.init_device_mesh(deca_ds.current_world().device.type, (dist.get_world_size(),))
    for module in [*(model.body if layers is None else layers), model]:
        fully_shard(module, mesh=mesh, **options)
    return model


def engine(model, stage, settings, parameters=None, accumulation=1, config=None):
    import deepspeed

    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": accumulation,
        "gradient_clipping": settings.get("max_grad_norm", 0),
        "optimizer": {"type": "DECA", "params": settings},
        **(config or {}),
    }
    # Small parameters persist and large ones are gathered, as in a real model.
    config["zero_optimization"] = {"stage": stage, "stage3_param_persistence_threshold": 12} | config.get(
        "zero_optimization", {}
    )
    return deepspeed.initialize(model=model, model_parameters=parameters, config=config)[0]


def tensor_bytes():
    """The memory of all live tensors of this process, each storage once."""
    gc.collect()
    storages = (
        item.untyped_storage() for item in gc.get_objects() if type(item) in (torch.Tensor, nn.Parameter)
    )
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
