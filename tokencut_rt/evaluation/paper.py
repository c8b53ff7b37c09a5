"""The scores that Wang et al. (TPAMI 2023) report for DINO ViT-S/16."""

from pathlib import Path

PAPER_LATENCY_MS = 320.0

# Keyed by dataset kind and size. From Tables 1 to 3, without edge refinement; video uses RAFT flow.
_PAPER_SCORES = {
    ("voc", 5011): ("VOC07", {"CorLoc": 68.8}),
    ("voc", 11540): ("VOC12", {"CorLoc": 72.1}),
    ("coco", 19817): ("COCO20K", {"CorLoc": 58.8}),
    ("saliency", 1000): ("ECSSD", {"max F": 80.3, "IoU": 71.2, "accuracy": 91.8}),
    ("saliency", 5019): ("DUTS-TE", {"max F": 67.2, "IoU": 57.6, "accuracy": 90.3}),
    ("saliency", 5168): ("DUT-OMRON", {"max F": 60.0, "IoU": 53.3, "accuracy": 88.0}),
    ("davis", 20): ("DAVIS 2016", {"Jaccard": 64.3}),
    ("fbms", 30): ("FBMS", {"Jaccard": 60.2}),
    ("segtrack", 14): ("SegTrack v2", {"Jaccard": 59.6}),
}


def get_paper_scores(kind: str, count: int, root: Path) -> tuple[str, dict[str, float]] | None:
    """Return the name and published scores of the `kind` of dataset with `count` items, if any."""
    entry = _PAPER_SCORES.get((kind, count))
    if entry and entry[0] == "ECSSD" and "ecssd" not in str(root.resolve()).lower():
        return None  # many other datasets have 1,000 images
    return entry
