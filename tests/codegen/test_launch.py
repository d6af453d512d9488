"""One executable at many sizes."""

import stridewise as torch
from stridewise.codegen.cpu.running import batches


def test_results_that_are_allocated_together_are_reused_only_when_free(monkeypatch):
    monkeypatch.setattr(batches, "_batches", ())
    grow = torch.compile(lambda cache, row: [torch.cat([x, row + n]) for n, x in enumerate(cache)])
    cache, kept = [torch.zeros(40, 128) for _ in range(9)], []
    for step in range(30):
        cache = grow(cache, torch.full((1, 128), float(step)))
        kept.append((step, cache[step % 9][40:]))
    for step, rows in kept:
        assert torch.equal(rows, (torch.arange(step + 1.0)[:, None] + step % 9).expand(-1, 128))
    assert 0 < len(batches._batches) < 12
