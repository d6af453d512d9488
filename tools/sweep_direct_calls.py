"""Which of transformers' model types make a direct call at a length that they have not seen.

python -m tools.sweep_direct_calls [TYPE ...]
"""

import sys

import stridewise

TYPES = """
    albert bart bert big_bird bloom camembert codegen cohere convbert deberta-v2 distilbert electra
    ernie falcon gemma gemma2 gpt2 gpt_bigcode gpt_neo gpt_neox gptj granite llama marian mistral
    mixtral mobilebert modernbert mpnet olmo opt pegasus phi phi3 qwen2 qwen3 roberta starcoder2 t5
    xlnet
"""
SEEN, UNSEEN = (9, 11, 13, 15, 17, 19, 23), 21


def outcome(model_type):
    """None if it is direct, and otherwise the reason. The result must be eager mode's."""
    from tools import tiny_models

    tiny = tiny_models.build(model_type)
    model, compiled = tiny.model, stridewise.compile(tiny.model)

    def inputs(length):
        tokens = stridewise.randint(3, 30, (tiny_models.BATCH, length))
        given = {name: tokens.clone() for name in tiny.inputs if name.endswith("input_ids")}
        return given | {"attention_mask": stridewise.ones_like(tokens)}

    for length in SEEN:
        compiled(**inputs(length))
    before, last = stridewise.stats(compiled).direct_calls, inputs(UNSEEN)
    stridewise.testing.assert_close(compiled(**last)[0], model(**last)[0], atol=1e-4, rtol=1e-3)
    if stridewise.stats(compiled).direct_calls > before:
        return None
    return stridewise.explain(compiled)(**last).replay_reason or "its guards did not settle"


def main(types):
    stridewise.install_as_torch()
    reasons = {}
    for model_type in types:
        with stridewise.no_grad():
            reasons[model_type] = outcome(model_type)
        print(model_type, reasons[model_type] or "direct", flush=True)
    print(f"{list(reasons.values()).count(None)} of {len(types)} are direct")


if __name__ == "__main__":
    main(sys.argv[1:] or TYPES.split())
