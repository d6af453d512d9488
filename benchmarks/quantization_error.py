"""How far quantization moves a language model's predictions, beside llama.cpp's formats.

    python -m benchmarks.quantization_error

It needs `transformers` and `gguf`, and downloads the weights. The measure is the KL divergence of
the next token's distribution from float32's, averaged over a text. Q8_0 and Q4_0 round every matrix
as `gguf` does, and leave the activations alone.
"""

import argparse
import copy
import time

import numpy as np

import stridewise as torch
from stridewise.quantization import QuantizedWeight, quantize_

PEERS = {"int8": "Q8_0", "int4": "Q4_0"}
TEXT = """\
The ferry left the harbour a little after six, while the town behind it was still deciding whether
to wake. Marta stood at the rail with a paper cup of coffee and watched the lighthouse grow small.
She had not been back to the island for eleven years. Her aunt had written in March to say that the
roof of the old house was leaking again, that the man who used to mend it had moved to the mainland,
and that she did not intend to spend another winter moving buckets from one room to the next. It was
not quite an invitation, but Marta had known her aunt long enough to read it as one.

"You look tired," her aunt said at the gate. "Have you eaten anything?"

"I had a sandwich on the boat."

"That is not what I asked. Come in, and mind the second step, because it is loose."

Bread needs only four things: flour, water, salt and yeast. When flour is mixed with water, two of
its proteins join to form gluten, an elastic network that can hold gas. The yeast feeds on sugars
and gives off carbon dioxide, which is trapped in thousands of small bubbles, so that the dough
slowly rises. Salt tightens the gluten and slows the yeast. A baker who is in a hurry can put the
bowl in a warm place, but most agree that a long, cool rise gives a better flavour. To make one
loaf, stir 500 grams of flour with 350 grams of water, 10 grams of salt and a teaspoon of dried
yeast. Cover the bowl and leave it overnight. In the morning, shape the dough, let it rest for an
hour, and bake it in a very hot oven until the crust is dark and the loaf sounds hollow.

The tides are caused mainly by the Moon. Its gravity pulls more strongly on the near side of the
Earth than on the far side, and this difference stretches the oceans into two bulges. As the planet
turns, most coasts pass through both of them, and so they see two high tides in a little more than a
day. The Sun has a similar effect, though less than half as large. When the Sun and the Moon are in
line, their effects add up, and the range between high and low water is at its greatest. The shape
of the coast matters as well. In a long bay that narrows towards its head, the water may rise by
more than ten metres, while in a nearly enclosed sea it hardly moves at all.

Before the railways, every town kept its own time. Noon was the moment when the sun stood highest
over the market square, and nobody was troubled that the clocks of a city fifty miles to the west
ran a few minutes behind. A coach took most of a day to get there, and the traveller simply reset
his watch on arrival. Trains changed that. A timetable with a different clock for each station was
confusing at best, and on a single track it was dangerous. The companies therefore began to use one
time along the whole of their lines, and sent it out each morning by telegraph. Some towns resisted
for years, and a few public clocks were given two minute hands, but in the end convenience won.

The council met on Tuesday evening to discuss the future of the public library, which has been
closed since a pipe burst in January. Repairs are expected to cost far more than was first thought.
Several members argued that the money would be better spent on a new building near the school, where
there is room for parking. Others replied that older residents would find it hard to get there,
since the bus runs only twice a day. After nearly three hours of debate, the council voted to ask an
engineer for a second opinion. In the meantime, books can be borrowed and returned at the post
office.

A computer stores a number in a fixed amount of space, so most fractions have to be rounded. The
error in any one step is tiny, and usually it does no harm. Trouble begins when a program subtracts
two values that are almost equal, because the leading digits cancel and what remains is mostly
noise. For the same reason, it is unwise to test whether two results are exactly the same. A careful
programmer asks instead whether they are close enough for the purpose at hand, and writes down what
that purpose is, so that the next person to read the code does not have to guess.

Dear Thomas, thank you for the seeds, which arrived safely last week. I have sown the beans along
the south wall, as you suggested, and the first of them are already showing. The tomatoes are less
happy. I think that I planted them out too early, for we had a frost on the ninth and the lower
leaves have turned yellow. Should I start again, or is it worth waiting to see if they recover? The
children send their love, and want to know when you are coming to see the new puppy. We have a spare
bed whenever you want it, and I promise not to make you dig. With best wishes from us all, Helen.

By the end of the summer the roof was sound. Marta had learned to carry slates up a ladder, to tell
from the colour of the sea when rain was on its way, and to lose at cards without complaining. On
her last evening they sat outside until it was too dark to see the water. Neither of them mentioned
the morning boat. When at last her aunt got up to go in, she stopped at the door and remarked, as if
to nobody in particular, that the windows would certainly need painting next year.
"""


def with_gguf_rounding(model, name):
    """A copy whose matrices have been through the format, and its bits a weight."""
    import gguf

    model, kind = copy.deepcopy(model), gguf.GGMLQuantizationType[name]
    for matrix in (each for each in model.parameters() if each.ndim == 2):
        matrix.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(matrix.numpy(), kind), kind)))
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    return model, 8 * size / weights


def bits_a_weight(model):
    stored = [each for each in model.modules() if isinstance(each, QuantizedWeight)]
    size = sum(buffer.nbytes for each in stored for buffer in each.buffers())
    return 8 * size / sum(np.prod(each.shape) for each in stored)


def predictions(model, tokens):
    return model(tokens, use_cache=False).logits[0].log_softmax(-1)


def divergence(exact, rounded):
    return float((exact.exp() * (exact - rounded)).sum(-1).mean())


def rows(model, tokens):
    exact = predictions(model, tokens)
    for weights, peer in PEERS.items():
        rounded, bits = with_gguf_rounding(model, peer)
        theirs = divergence(exact, predictions(rounded, tokens))
        yield f"| {peer} | float32 | {bits:.2f} | {theirs:.5f} | 1.00 | |"
        for activations in (None, "int8"):
            rounded, start = copy.deepcopy(model), time.perf_counter()
            quantize_(rounded, weights, activations)
            seconds = time.perf_counter() - start
            ours = divergence(exact, predictions(rounded, tokens))
            figures = f"{bits_a_weight(rounded):.2f} | {ours:.5f} | {ours / theirs:.2f}"
            yield f"| {weights} | {activations or 'float32'} | {figures} | {seconds:.1f} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a name on Hugging Face, or a folder",
    )
    args = parser.parse_args()
    torch.install_as_torch()
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    text = "\n\n".join(each.replace("\n", " ") for each in TEXT.split("\n\n"))
    tokens = AutoTokenizer.from_pretrained(args.model)(text, return_tensors="pt").input_ids
    print(f"{args.model}, {tokens.numel()} tokens\n")
    print("| Weights | Activations | Bits a weight | KL | Over the peer's | Seconds to quantize |")
    print("|---|---|--:|--:|--:|--:|")
    for row in rows(model.requires_grad_(False), tokens):
        print(row, flush=True)


if __name__ == "__main__":
    main()
