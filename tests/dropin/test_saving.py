"""What a script saves in the middle of a block, and where it goes."""

import copy
from argparse import Namespace
from dataclasses import dataclass

import deepspeed
import pytest
import torch
from accelerate import Accelerator
from safetensors.torch import load_file, save_file, save_model

import deca_ds
from deca_ds.errors import LinkError
from deca_ds.world import local_worlds
from tests.dropin.tiny import config, make_data, make_model, same
from tests.ranks import run_ranks

RULES = {
    "tracking": {"signal": "tracking", "gossip_every": 100},
    # Three steps into the third block. The two before it were never averaged.
    "paper": {"preset": "paper", "topology": {"matrix": [[0.9, 0.1], [0.1, 0.9]]}},
}
STEPS = 11


@dataclass
class Snapshot:
    weights: dict


def prefixed(model, prefix):
    return {prefix + name: value.clone() for name, value in model.state_dict().items()}


def unprefixed(weights, prefix):
    return {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}


#: How a script packs the model, and how the weights are got back.
FORMS = {
    "nested": (lambda m: {"a": [1, ({"model": m.state_dict()},)]}, lambda x: x["a"][1][0]["model"]),
    "dataclass": (lambda m: Snapshot(copy.deepcopy(m.state_dict())), lambda x: x.weights),
    "namespace": (lambda m: Namespace(weights=m.state_dict()), lambda x: x.weights),
    "object": (lambda m: m, lambda x: x.state_dict()),
    "copied object": (lambda m: {"model": copy.deepcopy(m)}, lambda x: x["model"].state_dict()),
    "module.": (lambda m: prefixed(m, "module."), lambda x: unprefixed(x, "module.")),
    "compiled": (
        torch.inference_mode()(lambda m: prefixed(m, "_orig_mod.")),
        lambda x: unprefixed(x, "_orig_mod."),
    ),
    "in parts": (
        lambda m: [m.model.state_dict(), m.lm_head.weight],
        lambda x: {f"model.{name}": value for name, value in x[0].items()} | {"lm_head.weight": x[1].data},
    ),
}


def start(rule):
    model = make_model(tie_word_embeddings=True)
    deca_ds.fast_step(model)
    return model, deca_ds.DECA(model, lr=1e-2, inner_steps=4, layers_per_block=1, **RULES[rule])


def train(model, optimizer, until):
    while optimizer.steps < until:
        ids = make_data(1, seed=100 * optimizer.world.client + optimizer.steps)[0]["input_ids"][None]
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    optimizer.settle()
    return copy.deepcopy(model.state_dict())


def save_in_every_form(folder, rule):
    folder.mkdir(exist_ok=True)
    undisturbed = train(*start(rule), 20)
    model, optimizer = start(rule)
    older = train(model, optimizer, STEPS - 1)
    own, back = train(model, optimizer, STEPS), {}
    for form, (pack, unpack) in FORMS.items():
        torch.save(pack(model), folder / "form.pt")
        back[form] = unpack(torch.load(folder / "form.pt", weights_only=False))
    save_file(prefixed(model, ""), folder / "file.safetensors")
    save_model(model, str(folder / "model.safetensors"))
    Accelerator().save({"model": model.state_dict()}, folder / "accelerate.pt")
    back["save_file"] = load_file(folder / "file.safetensors")
    back["accelerate"] = torch.load(folder / "accelerate.pt")["model"]
    tied = load_file(folder / "model.safetensors")
    back["save_model"] = tied | {"model.embed_tokens.weight": tied["lm_head.weight"]}
    torch.save(
        {"model": model.state_dict(), "older": older, "optimizer": optimizer.state_dict()}, folder / "all.pt"
    )
    ends = [train(model, optimizer, 20)]
    model, optimizer = start(rule)
    checkpoint = torch.load(folder / "all.pt")
    model.load_state_dict(checkpoint["model"])
    optimizer.load_state_dict(checkpoint["optimizer"])
    ends.append(train(model, optimizer, 20))
    back["checkpoint"] = checkpoint["model"]
    return Namespace(
        own=own, back=back, older=(older, checkpoint["older"]), undisturbed=undisturbed, ends=ends
    )


def engine_in_a_folder_named_like_a_client(folder, world):
    engine = deepspeed.initialize(model=make_model(), config=config())[0]
    engine.save_checkpoint(folder / "client-1/out", "tag", {"client": world.client})
    # Format 1 wrote straight into such a folder.
    older = folder / f"older/client-{world.client}"
    older.parent.mkdir(exist_ok=True)
    engine.save_checkpoint(folder / f"new-{world.client}", "tag", {"client": world.client})
    world.own_path(folder / f"new-{world.client}").rename(older)
    world.gather(None)
    return [engine.load_checkpoint(place)[1]["client"] for place in (folder / "client-1/out", older)]


def save_after_the_other_has_left(folder, world):
    model, optimizer = start("tracking")
    own = train(model, optimizer, 3)
    if world.client:
        return world.close()
    with pytest.raises(LinkError, match="saved this client's own weights"):
        save_file(prefixed(model, ""), folder / "alone.safetensors")
    return same(own, load_file(folder / "alone.safetensors"))


def all_cases(folder):
    world = deca_ds.init_distributed(2, timeout=120)
    results = {rule: save_in_every_form(folder / rule, rule) for rule in RULES}
    for result in results.values():
        result.back = {form: dict(weights) for form, weights in result.back.items()}
    results["engine"] = engine_in_a_folder_named_like_a_client(folder, world)
    return results | {"alone": save_after_the_other_has_left(folder, world), "folder": folder}


@pytest.fixture(scope="module")
def clients(tmp_path_factory):
    return run_ranks(2, all_cases, tmp_path_factory.mktemp("saving"))


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("form", [*FORMS, "save_file", "save_model", "accelerate", "checkpoint"])
def test_the_saved_weights_are_the_clients_average(clients, rule, form):
    first, second = (client[rule].own for client in clients)
    mean = {name: (first[name] + second[name]) / 2 for name in first}
    assert max((mean[name] - first[name]).abs().max() for name in mean) > 1e-5
    for client in clients:
        torch.testing.assert_close(client[rule].back[form], mean, atol=1e-7, rtol=0)


@pytest.mark.parametrize("rule", RULES)
def test_saving_disturbs_nothing_and_the_model_with_its_optimizer_resumes_bit_for_bit(clients, rule):
    for client in clients:
        assert all(same(end, client[rule].undisturbed) for end in client[rule].ends)
        assert same(*client[rule].older)


def test_safetensors_files_go_to_each_clients_own_place(clients):
    assert len(list(clients[0]["folder"].glob("paper/**/model.safetensors"))) == 2


def test_an_engine_reads_back_its_own_clients_checkpoint_from_a_folder_named_like_a_client(clients):
    assert [client["engine"] for client in clients] == [[0, 0], [1, 1]]


def test_a_client_that_is_left_alone_still_writes_its_own_weights(clients):
    assert clients[0]["alone"]


@pytest.mark.parametrize(
    "paths",
    [
        ["/data/client-1/out"],
        ["client-1"],
        ["out", "out/client-1"],
        ["out/client-1", "out"],
        ["out", "out/client-2/logs", "out/logs"],
        ["/data/client-1/out", "/data"],
    ],
)
def test_no_two_clients_share_a_place_and_no_place_is_redirected_again(paths):
    worlds = local_worlds(3)
    places = [(world, path, world.own_path(path)) for path in paths for world in worlds]
    owners = {}
    for world, path, place in places:
        assert owners.setdefault(place, world) is world
        assert world.own_path(path) == world.own_path(place) == place
        assert world.own_path(str(place.absolute() / "step-5")) == place.absolute() / "step-5"
