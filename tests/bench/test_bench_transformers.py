"""What the benchmark of transformers makes of its results. Its jobs would download weights."""

from benchmarks import transformers_jobs


def result(seconds, outputs, **more):
    return {"failure": None, "seconds": seconds, "outputs": outputs, **more}


def test_the_margin_is_over_the_fastest_peer():
    row = {"compiled": result(1, [], direct=0.5), "eager": result(2, [])}
    row |= {"torch": result(4, []), "torch.compile": result(3, [])}
    table = transformers_jobs.speeds({"t5": row})
    assert "50%" in table and table.endswith("Geometric mean: 3.00x")


def test_other_tokens_and_failures_are_faults():
    row = {"compiled": result(1, [[5000], [7]]), "torch": result(1, [[5001], [7], [8]])}
    row |= {"torch.compile": result(1, [[5001]]), "frozen": {"failure": "OSError"}}
    wrong, failed = transformers_jobs.faults({"t5": row})
    assert wrong.startswith("t5, compiled: relative error") and failed == "t5, frozen: OSError"
