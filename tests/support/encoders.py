"""Tiny Hugging Face encoders with random weights, and images that they can tell apart."""

import json

import numpy as np
import torch
import transformers

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "a", "film", "plot"]
PREPROCESSING = {
    "size": {"shortest_edge": 20},
    "do_center_crop": True,
    "crop_size": {"height": 16, "width": 16},
    "image_mean": [0.5, 0.4, 0.3],
    "image_std": [0.2, 0.25, 0.3],
    "resample": 3,
}


def save_image_encoder(folder, seed=0, kind="dinov2"):
    """The transformers have just enough weights for their features to be kept."""
    shape = {"hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2}
    shape |= {"image_size": 16, "patch_size": 8}
    config = {
        "dinov2": lambda: transformers.Dinov2Config(**shape),
        "vit": lambda: transformers.ViTConfig(**shape, intermediate_size=128),
        "resnet": lambda: transformers.ResNetConfig(
            embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic"
        ),
    }[kind]()
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        transformers.AutoModel.from_config(config).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(PREPROCESSING))


def save_text_encoder(folder, **options):
    options |= {"initializer_range": 0.3}
    config = transformers.DistilBertConfig(
        vocab_size=len(WORDS), dim=16, n_layers=2, n_heads=2, hidden_dim=16, **options
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        transformers.DistilBertModel(config).save_pretrained(folder)
    vocabulary = {word: at for at, word in enumerate(WORDS)}
    transformers.DistilBertTokenizer(vocab=vocabulary).save_pretrained(folder)


def tinted(count, seed=0):
    """Noise, with the class's channel brighter."""
    rng = np.random.default_rng(seed)
    images, labels = rng.integers(150, size=(count, 3, 12, 12)), rng.integers(3, size=count)
    images[np.arange(count), labels] += 100
    return images.astype(np.uint8), labels
