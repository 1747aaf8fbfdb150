"""DECA written out plainly for all clients in one process. It shares no code with the package."""

import copy

import torch

_ADAM = ("m", "v", "m_correction", "v_correction", "adam", "reset")
#: The lines of each rule, as `without` names them.
LINES = {
    "paper": (*_ADAM, "gossip", "signal", "bma_m", "bma_v"),
    "tracking": (*_ADAM, "gossip", "track", "correction", "leak", "closing"),
    "exact": (*_ADAM, "sum", "shares", "clip", "clip_after_sum"),
}


def ring(clients):
    if clients <= 3:
        return [[1 / clients] * clients] * clients
    return [
        [1 / 3 if (i - j) % clients in (0, 1, clients - 1) else 0 for j in range(clients)]
        for i in range(clients)
    ]


def one_way(clients):
    """A directed ring. Unlike a small plain ring, it leaves the clients apart after gossip."""
    return [[{0: 0.7, 1: 0.3}.get((j - i) % clients, 0) for j in range(clients)] for i in range(clients)]


def train(
    model,
    loss_of,
    blocks,
    weights,
    *,
    steps,
    inner_steps,
    lr,
    rule,
    shares=None,
    eps=1e-8,
    clip=None,
    group_of=None,
    without=None,
):
    """Return each client's fp32 weights. `loss_of(model, client, step)` is a client's loss.

    A block maps parameter names to slices of rows. `group_of(name)` gives a factor on `lr` and a weight decay.
    Under "exact", each client is the one that has all batches, and whose loss is their mean weighted by `shares`.
    `without` leaves one line of the rule out.
    """
    paper, exact, tracking = (rule == name for name in ("paper", "exact", "tracking"))
    a1, a2, b1, b2 = 0.9 if paper else 0.5, 0.999, 0.9, 0.999
    clients = range(len(weights))
    shares = [1] * len(weights) if shares is None or without == "shares" else shares

    def gradient(own, block, loss, limit):
        parameters = dict(own.named_parameters())
        found = torch.autograd.grad(loss, [parameters[name] for name in block], materialize_grads=True)
        g = {name: grad.float()[block[name]] for name, grad in zip(block, found, strict=True)}
        norm = sum(part.square().sum() for part in g.values()).sqrt()
        return {name: part * min(1, limit / (norm + 1e-6)) if limit else part for name, part in g.items()}

    models = [copy.deepcopy(model) for _ in clients]
    x = [{name: p.detach().float().clone() for name, p in model.named_parameters()} for _ in clients]
    m, v, c = ([{name: torch.zeros_like(p) for name, p in own.items()} for own in x] for _ in range(3))
    for step in range(steps):
        block, r = blocks[step // inner_steps % len(blocks)], step % inner_steps
        grads = []
        for i in clients:
            parameters = dict(models[i].named_parameters())
            with torch.no_grad():
                for name, parameter in parameters.items():
                    parameter.copy_(x[i][name])
            if without == "clip_after_sum":
                each = [gradient(models[i], block, loss_of(models[i], j, step), clip) for j in clients]
                grads.append(
                    {name: sum(shares[j] * each[j][name] for j in clients) / sum(shares) for name in block}
                )
                continue
            loss = loss_of(models[i], i, step)
            if exact and without != "sum":
                loss = sum(shares[j] * loss_of(models[i], j, step) for j in clients) / sum(shares)
            grads.append(gradient(models[i], block, loss, None if without == "clip" else clip))
        for name, rows in block.items():
            factor, decay = group_of(name) if group_of else (1, 0)
            rate, decayed, half, root = lr * factor, [], [], []
            used = [grads[i][name] for i in clients]
            if tracking and without != "track":
                y = [used[i] + (c[i][name][rows] if r and without != "correction" else 0) for i in clients]
                for i in clients:
                    mixed = sum(weights[i][j] * (y[j] - y[i]) for j in clients) * (r < inner_steps - 1)
                    c[i][name][rows] = (1 if without == "leak" else 0.95) * (
                        (c[i][name][rows] if r else 0) + mixed
                    )
                    used[i] = y[i] + mixed
            for i in clients:
                g, mi, vi = used[i], m[i][name][rows], v[i][name][rows]
                if r == 0 and without != "reset":
                    mi.zero_(), vi.zero_()
                mi[:] = g if without == "m" else a1 * mi + (1 - a1) * g
                vi[:] = g * g if without == "v" else a2 * vi + (1 - a2) * g * g
                m_hat = mi if without == "m_correction" else mi / (1 - a1 ** (r + 1))
                v_hat = vi if without == "v_correction" else vi / (1 - a2 ** (r + 1))
                root.append(v_hat.sqrt() + eps)
                decayed.append(x[i][name][rows] * (1 - rate * decay))
                half.append(decayed[i] if without == "adam" else decayed[i] - rate * m_hat / root[i])
            for i in clients:
                gossips = without != "gossip" and (paper or (tracking and r % 2))
                pull = sum(weights[i][j] * (half[j] - half[i]) for j in clients) * gossips
                mixed = half[i] + pull
                h = (mixed - decayed[i]) * (without != "signal")
                if paper and without != "bma_m":
                    m[i][name][rows] = b1 * m[i][name][rows] + (1 - b1) * h
                if paper and without != "bma_v":
                    v[i][name][rows] = b2 * v[i][name][rows] + (1 - b2) * h * h
                x[i][name][rows] = mixed
            if tracking and r == inner_steps - 1 and without != "closing":
                mean = average(x)[name][rows]
                for i in clients:
                    x[i][name][rows] = mean
    return x


ADAPTER_LINES = ("adapters", "input_factors", "lasting_moments", "joint_clip", "own_group")


def train_adapted(
    model,
    loss_of,
    blocks,
    shares,
    *,
    steps,
    inner_steps,
    lr,
    adapter_lr,
    rank,
    eps,
    clip,
    group_of,
    without=None,
):
    """Exact agreement with adapters, by autograd and torch's AdamW. Returns the weights with their adapters added."""
    generator, frozen = torch.Generator().manual_seed(0), dict(model.named_parameters())
    x = {name: p.detach().clone().requires_grad_() for name, p in frozen.items()}
    factors = {}
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and name.startswith("body") and module.weight.requires_grad:
            outputs, inputs = module.weight.shape
            a = (2 * torch.rand(rank, inputs, generator=generator) - 1) / inputs**0.5
            factors[f"{name}.weight"] = a.requires_grad_(), torch.zeros(outputs, rank, requires_grad=True)

    def adam(groups):
        return torch.optim.AdamW(groups, betas=(0.5, 0.999), eps=eps, weight_decay=0)

    def of_adapters():
        rates = (0 if without == "input_factors" else 1 / 4), 1
        return adam(
            {
                "params": [factor],
                "lr": adapter_lr * share * (1 if without == "own_group" else group_of(name)[0]),
            }
            for name, pair in factors.items()
            for factor, share in zip(pair, rates, strict=True)
        )

    def whole():
        return x | {name: x[name] + b @ a for name, (a, b) in factors.items()}

    thin = of_adapters()
    for step in range(steps):
        block = blocks[step // inner_steps % len(blocks)]
        if step % inner_steps == 0:
            rates = {name: group_of(name) for name in block}
            full = adam({"params": [x[n]], "lr": lr * f, "weight_decay": d} for n, (f, d) in rates.items())
            thin = of_adapters() if without == "lasting_moments" else thin
        weights = whole()

        def current(*args, weights=weights):
            return torch.func.functional_call(model, weights, args)

        loss = sum(share * loss_of(current, client, step) for client, share in enumerate(shares)) / sum(
            shares
        )
        trained = [*(x[name] for name in block), *(factor for pair in factors.values() for factor in pair)]
        for tensor, gradient in zip(trained, torch.autograd.grad(loss, trained), strict=True):
            tensor.grad = gradient
        torch.nn.utils.clip_grad_norm_(trained[: len(block)] if without == "joint_clip" else trained, clip)
        full.step()
        if without != "adapters":
            thin.step()
    return {name: weight.detach() for name, weight in whole().items()}


def average(weights):
    return {name: torch.stack([own[name] for own in weights]).double().mean(0).float() for name in weights[0]}


def distance(first, second):
    assert first.keys() == second.keys()
    return max((first[name].float() - second[name].float()).abs().max().item() for name in first)
