"""Pretrained models from Hugging Face: what `convert` does to their predictions, and uncertainty for a head."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

import torch
from sklearn.datasets import load_sample_images
from torch import Tensor

from aebgpu import nn
from bench.accuracy import posthoc
from bench.report import ROOT, Cell, Table, Target, column

RESNET = "timm/resnet18.a1_in1k"
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
HEAD = ["pre_classifier", "classifier"]
METHODS = posthoc.RIVALS | {"ADF": posthoc.adf()}


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--sentences",
        type=Path,
        nargs="+",
        required=True,
        help="files of lines 'text<tab>0 or 1', such as those of UCI's Sentiment Labelled Sentences",
    )


def run(options: Namespace) -> list[Table]:
    # transformers imports a package named `kernels`, which the checkout's folder of that name would hide.
    sys.path[:] = [path for path in sys.path if Path(path).resolve() != ROOT]
    try:
        import timm
        import transformers
    except ImportError as error:
        raise ImportError("This benchmark needs its models' libraries. Run `pip install '.[pretrained]'`.") from error

    torch.manual_seed(0)
    texts, labels = _sentences(options.sentences)
    tokenizer = transformers.AutoTokenizer.from_pretrained(DISTILBERT)
    bert = transformers.AutoModelForSequenceClassification.from_pretrained(DISTILBERT).to(options.device).eval()
    features, converted_logits = _read(texts, tokenizer, nn.convert(bert, only=HEAD), options.device)
    head = torch.nn.Sequential(bert.pre_classifier, torch.nn.ReLU(), bert.classifier)

    resnet = timm.create_model(f"hf_hub:{RESNET}", pretrained=True).to(options.device).eval()
    images = _crops(64 if options.quick else 400).to(options.device)
    with torch.no_grad():
        net = nn.convert(resnet)
        agreements = [
            _agreement("ResNet-18, whole", torch.cat([net(some).mean for some in images.split(16)]), resnet(images)),
            _agreement("DistilBERT's head", converted_logits, head(features)),
        ]
    return [
        Table(
            "Predictions after converting with the defaults",
            f"`{RESNET}` on random crops of scikit-learn's two photographs, and `{DISTILBERT}` with "
            f"`only={HEAD}` on the sentences.",
            agreements,
            targets=[Target("Same top class, %", column(agreements, "Same top class, %"), least=99)],
        ),
        _uncertain_head(head, features, labels.to(options.device), 2 if options.quick else 10),
    ]


def _sentences(paths: list[Path]) -> tuple[list[str], Tensor]:
    texts = []
    labels = []
    for path in paths:
        for line in filter(None, path.read_text(encoding="utf-8").split("\n")):
            text, _, label = line.rpartition("\t")
            if label not in ("0", "1"):
                raise ValueError(f"{path} has the line {line!r}, which does not end in a tab and then 0 or 1.")
            texts.append(text.strip())
            labels.append(int(label))
    return texts, torch.tensor(labels)


@torch.no_grad()
def _read(texts: list[str], tokenizer: Any, net: Any, device: torch.device) -> tuple[Tensor, Tensor]:
    """What the head is given for each text, and the means of the converted model's logits."""
    features: list[Tensor] = []
    net.pre_classifier.register_forward_pre_hook(lambda _module, inputs: features.append(inputs[0].clone()))
    order = torch.tensor([len(text) for text in texts]).argsort()  # so that a batch needs little padding
    logits = []
    for rows in order.split(32):
        tokens = tokenizer([texts[row] for row in rows], padding=True, truncation=True, return_tensors="pt")
        logits.append(net(**tokens.to(device)).logits.mean)
    return torch.cat(features)[order.argsort()], torch.cat(logits)[order.argsort()]


def _crops(count: int) -> Tensor:
    photographs = [torch.tensor(image).permute(2, 0, 1) / 255 for image in load_sample_images().images]
    crops = []
    for index in range(count):
        photograph = photographs[index % 2]
        side = int(torch.randint(100, min(photograph.shape[1:]), ()))
        top, left = (int(torch.randint(length - side, ())) for length in photograph.shape[1:])
        crop = photograph[None, :, top : top + side, left : left + side]
        crops.append(torch.nn.functional.interpolate(crop, 224, mode="bilinear", antialias=True))
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]  # ImageNet's
    return (torch.cat(crops) - mean) / std


def _agreement(name: str, logits: Tensor, original: Tensor) -> dict[str, Cell]:
    return {
        "Model": name,
        "Inputs": len(logits),
        "Same top class, %": 100 * (logits.argmax(1) == original.argmax(1)).float().mean().item(),
        "Largest change of a logit": (logits - original).abs().max().item(),
    }


def _uncertain_head(head: torch.nn.Module, x: Tensor, y: Tensor, seeds: int) -> Table:
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in METHODS}
    for seed in range(seeds):
        torch.manual_seed(seed)
        training, held_out, test = torch.randperm(len(x)).tensor_split([len(x) // 2, len(x) * 2 // 3])
        data = posthoc.Data(x[training], y[training], x[held_out], y[held_out], batch_size=32)
        for name, method in METHODS.items():
            runs[name].append(posthoc.score(method, head, data, x[test], y[test], None))
    description = (
        f"The head's own two layers, on {len(x):,} labelled sentences: half to fit on, a sixth for the rivals' "
        f"tuning and a third to test. ADF takes one epoch. Mean ± standard error over {seeds} random splits. UCI's "
        "Sentiment Labelled Sentences are by Kotzias and others (KDD 2015)."
    )
    return Table("Uncertainty for DistilBERT's head", description, [posthoc.summary(*run) for run in runs.items()])
