"""What a compiled function keeps: for each new length, after its deletion, and of its arguments."""

import argparse
import gc
import random
import statistics
import tempfile
import time
import weakref

import stridewise as torch
from benchmarks.harness import processes, report
from benchmarks.harness.suite import positive
from stridewise.bench.measures import duration

nn, F = torch.nn, torch.nn.functional
WORDS, WIDTH, HEADS, DEPTH, BATCH = 128, 32, 4, 2, 4
SHORTEST = 8
SETTLED = 30  # By this many lengths, the code that serves all of them has been compiled.


def transformer():
    layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, dropout=0.0, batch_first=True)
    encoder = nn.TransformerEncoder(layer, DEPTH)
    return nn.Sequential(nn.Embedding(WORDS, WIDTH), encoder, nn.Linear(WIDTH, WORDS))


def loss_of(model, optimizer, tokens):
    return F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())


def whole_step(model, optimizer, tokens):
    optimizer.zero_grad()
    loss = loss_of(model, optimizer, tokens)
    loss.backward()
    optimizer.step()
    return loss.detach()


def without_gradients(function, *arguments):
    with torch.no_grad():
        function(*arguments)


def then_backward(function, *arguments):
    function(*arguments).backward()


def plainly(function, *arguments):
    function(*arguments)


USES = {
    "forward": (loss_of, without_gradients),
    "forward, then backward": (loss_of, then_backward),
    "whole step": (whole_step, plainly),
}


def growth(use, lengths):
    """A line of the table. The lengths come round three times. Times are the processor's."""
    torch.set_num_threads(1)
    body, call = USES[use]
    function, model = torch.compile(body), transformer()
    optimizer = torch.optim.AdamW(model.parameters())

    def seconds_for(length):
        tokens = torch.randint(WORDS, (BATCH, length))
        start = time.process_time()
        call(function, model, optimizer, tokens)
        return time.process_time() - start

    new, resident = [], []
    for length in lengths:
        new.append(seconds_for(length))
        resident.append(resident_megabytes())
    rounds = [new[SETTLED:], *[[seconds_for(length) for length in lengths] for _ in range(2)]]
    cycled, graphs = resident_megabytes(), torch.stats(function).graphs_compiled
    function = None
    settled = resident[SETTLED - 1]
    sizes = (resident[0], settled, resident[-1] - settled, cycled, resident_megabytes())
    seconds = [duration(statistics.mean(each)) for each in rounds]
    return [*[f"{size:.0f}" for size in sizes], str(graphs), *seconds]


def growth_table(count):
    ascending = list(range(SHORTEST, SHORTEST + count))
    orders = {"ascending": ascending, "shuffled": random.Random(0).sample(ascending, count)}
    lines = [
        [f"{use}, {order}", *_in_a_new_process(growth, use, lengths)]
        for use in USES
        for order, lengths in orders.items()
    ]
    sizes = ["1st", f"{SETTLED}th", f"growth to {count}th", "3 rounds", "deleted"]
    return report.table(["MB", *sizes, "graphs", "round 1", "round 2", "round 3"], lines)


def dropped_models(count):
    """With the cycle collector off, so that only what is freed at once counts as freed."""
    step, references = torch.compile(whole_step), []
    gc.disable()
    for _ in range(count):
        model = transformer()
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(6):
            step(model, optimizer, torch.randint(WORDS, (BATCH, SHORTEST)))
        references.append([*map(weakref.ref, (model, optimizer, model[0].weight))])
        del model, optimizer
    alive = [str(sum(each() is not None for each in kind)) for kind in zip(*references)]
    line = [f"of {count} dropped", *alive, str(torch.stats(step).direct_calls)]
    return report.table(["still alive", "models", "optimizers", "weights", "direct calls"], [line])


def resident_megabytes():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmRSS")) / 1024


def _in_a_new_process(function, *arguments):
    """With empty caches, and the allocator as a user has it."""
    with (
        tempfile.TemporaryDirectory() as folder,
        processes.spawned(processes.caches_in(folder)) as run,
    ):
        return run(function, *arguments)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=positive, default=300, help="how many there are")
    parser.add_argument("--models", type=positive, default=10, help="how many are dropped")
    options = parser.parse_args()
    if options.lengths <= SETTLED:
        parser.error(f"--lengths must be more than {SETTLED}")
    print(growth_table(options.lengths), end="\n\n", flush=True)
    print(_in_a_new_process(dropped_models, options.models))


if __name__ == "__main__":
    main()
