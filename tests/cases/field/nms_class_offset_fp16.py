"""Per-class suppression of float16 boxes by a loop over classes, against one pass that shifts each
class's boxes apart. The shifted corners no longer fit float16, so duplicates survive."""

import torch

SOURCE = "https://github.com/MultimediaTechLab/YOLO/pull/234"
VERDICT = "imprecise"
WHERE = ["shifted_nms"]
PHASE = "forward"


def nms(boxes, scores, threshold):
    boxes, order, keep = boxes.float(), scores.argsort(descending=True, stable=True), []
    area = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    while order.numel():
        top, order = order[0], order[1:]
        keep.append(top)
        sides = torch.minimum(boxes[top, 2:], boxes[order, 2:]) - torch.maximum(
            boxes[top, :2], boxes[order, :2]
        )
        shared = sides.clamp(min=0).prod(1)
        order = order[~(shared / (area[top] + area[order] - shared) > threshold)]
    return torch.stack(keep)


def looped_nms(boxes, scores, labels):
    kept = torch.zeros_like(scores, dtype=torch.bool)
    for label in labels.unique():
        rows = (labels == label).nonzero()[:, 0]
        kept[rows[nms(boxes[rows], scores[rows], 0.5)]] = True
    return torch.cat([boxes, scores[:, None]], 1)[kept]


def shifted_nms(boxes, scores, labels):
    shift = labels.to(boxes) * (boxes.max() + 1)
    keep = nms(boxes + shift[:, None], scores, 0.5).sort().values
    return torch.cat([boxes, scores[:, None]], 1)[keep]


def case(dtype=torch.float16):
    torch.manual_seed(0)
    corner, size = torch.rand(8, 1, 2) * 1100, 20 + torch.rand(8, 1, 2) * 60
    boxes = (torch.cat([corner, corner + size], -1) + torch.randn(8, 5, 4)).view(-1, 4)
    labels = torch.tensor([0, 2, 15, 39, 56, 62, 67, 74]).repeat_interleave(5)
    args = (boxes.half().to(dtype), (0.3 + 0.7 * torch.rand(40)).half().to(dtype), labels)
    return {"reference": looped_nms, "candidate": shifted_nms, "args": args}
