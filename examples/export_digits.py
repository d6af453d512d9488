"""Train the network of mnist.py, and export it for the C program digits.c.

    python examples/export_digits.py build
    cc examples/digits.c build/digits.o -I build -lm -lpthread -o build/digits
    build/digits build/digits.weights build/images.bin

Beside the network it writes some held-out images, and prints what Python reads in them.
"""

import argparse
from pathlib import Path

import stridewise as torch
from stridewise import Tensor, nn
from stridewise.utils.data import random_split

if __package__:
    from examples import mnist
else:
    import mnist


class Reader(nn.Module):
    """Takes bytes and gives digits, so that the C program needs no arithmetic of its own."""

    def __init__(self, classifier: nn.Module) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        confidence, digit = self.classifier(pixels.unsqueeze(1) / 255).softmax(1).max(1)
        return digit, confidence


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--train", type=int, default=4000, help="how many images to train on")
    parser.add_argument("--show", type=int, default=10, help="how many held-out images to write")
    parser.add_argument("--cpu", help="a processor such as x86-64-v3; by default, this one")
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    digits = mnist.load_digits()
    unused = len(digits) - args.train - args.show
    if unused < 0 or args.train < mnist.BATCH_SIZE or args.show < 1:
        parser.error(f"of {len(digits)} images, train on at least {mnist.BATCH_SIZE} and show one")
    training, shown, _ = random_split(digits, [args.train, args.show, unused])
    classifier = mnist.Classifier()
    mnist.train(classifier, mnist.train_step, training, epochs=1)

    reader = Reader(classifier).eval()
    pixels = (torch.cat([image for image, _ in shown]) * 255).round().byte()
    shapes = {"pixels": {0: torch.export.Dim("count")}}
    program = torch.export.export(reader, (pixels,), dynamic_shapes=shapes)
    torch.export.build(program, args.folder, name="digits", cpu=args.cpu)
    (args.folder / "images.bin").write_bytes(pixels.numpy().tobytes())

    for digit, confidence in zip(*reader(pixels)):
        print(f"{digit.item()} {confidence.item():.4f}")


if __name__ == "__main__":
    main()
