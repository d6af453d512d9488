"""Real inputs, for measuring what quantization loses: noise would not show it."""

import functools
from pydoc_data.topics import topics

import numpy as np

IMAGENET_MEAN, IMAGENET_DEVIATION = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])


@functools.cache
def prose(repository):
    """Some thousands of tokens of Python's reference manual, by a published model's tokenizer."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))
    tokenizer.no_truncation()
    text = " ".join(" ".join(topics[name] for name in ("objects", "naming", "exceptions")).split())
    return np.array(tokenizer.encode(text).ids)


def photographs(random, batch, side, *_):
    """Crops of scikit-learn's two photographs, scaled as for ImageNet."""
    from sklearn.datasets import load_sample_images

    crops = []
    for photograph in random.generator.choice(load_sample_images().images, batch):
        top, left = (random.generator.integers(extent - side) for extent in photograph.shape[:2])
        crops.append(photograph[top : top + side, left : left + side])
    scaled = (np.float32(crops) / 255 - IMAGENET_MEAN) / IMAGENET_DEVIATION
    return [scaled.transpose(0, 3, 1, 2).copy()]
