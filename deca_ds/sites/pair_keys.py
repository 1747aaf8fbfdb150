"""The keys that a site shares with each other member of a view, from which the masks of its sums come."""

import json
from collections.abc import Sequence

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from deca_ds.sites.config import KeyPair
from deca_ds.sites.wire import View

#: Two sites learn each other's share of a sum, masked or not.
FEWEST_MASKED = 3


def pair_keys(own: KeyPair, public: Sequence[str], view: View) -> list[tuple[int, str]]:
    """`public` has all sites' keys in order. A key never comes twice, whatever is resumed: the view's number only
    rises while a site runs, and its life is drawn at each start."""
    secret, me = X25519PrivateKey.from_private_bytes(bytes.fromhex(own.secret)), public.index(own.public)

    def shared(other: int) -> str:
        pair = [(public[site], view.voters[site]) for site in sorted((me, other))]
        context = json.dumps(["deca-ds masks", view.epoch, pair]).encode()
        agreed = secret.exchange(X25519PublicKey.from_public_bytes(bytes.fromhex(public[other])))
        return HKDF(SHA256(), 32, None, context).derive(agreed).hex()

    return [(other, shared(other)) for other in view.members if other != me]
