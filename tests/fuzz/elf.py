"""Mutates ELF files and their unwind tables."""

import random
from contextlib import suppress

import kpac_rewrite
from kpac_rewrite.errors import KpacError
from kpac_rewrite.options import Mode, Options, Scope
from kpac_rewrite.verify import verify
from tests.fuzz import corpus
from tests.fuzz.mutation import mutate

build = corpus.build


def make_case(samples, seed, number):
    rng = random.Random(f"{seed}/{number}")
    sample = rng.choice(samples)
    data, kinds = mutate(rng, sample)
    scope = Scope.CHAR if "dwarf" in kinds else rng.choice((Scope.ALL, *Scope))
    names = ("*e*",) if rng.random() < 0.2 else ()
    return sample, data, Options(rng.choice(list(Mode)), rng.random() < 0.2, scope, unprotect=names)


def exercise(sample, data, options):
    """Whether the file was accepted or refused. Anything else is raised."""
    with suppress(KpacError):
        verify(data, sample.original)
    with suppress(KpacError):
        kpac_rewrite.restore(data)
    try:
        if sample.original:
            stored = kpac_rewrite.inspect(data, options, detail=True)
            options = Options(stored.mode, stored.race_free, stored.scope)
        result = kpac_rewrite.harden(data, options, detail=True)
    except KpacError:
        return "refused"
    if result.data is not data:
        output = bytes(result.data)
        with suppress(KpacError):
            kpac_rewrite.inspect(output, detail=True)
        with suppress(KpacError):
            verify(output, data)
        assert bytes(kpac_rewrite.restore(output).data) == data
    return "accepted"
