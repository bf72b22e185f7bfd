"""Losses, their hand-written gradients, and the routing of experts."""

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.public_faults.labels import fault, sides
from benchmarks.public_faults.models import VOCABULARY, Decoder, Experts, tokens, with_class


def with_experts(port, original=Experts):
    model = Decoder()
    for block in model.blocks:
        block.mlp = Experts()
    return with_class(model, Experts, original), with_class(model, Experts, port)


def with_losses(reference, candidate):
    """Each is given the logits of one model, and the labels."""
    model, labels = Decoder(), tokens().flatten()
    labels[[0, 5, 17]] = -100

    def side(loss):
        return lambda ids: loss(model(ids).flatten(0, 1), labels)

    return sides(side(reference), side(candidate), tokens())


def distilling(reference, candidate):
    """Each is given a student's logits, a teacher's, and the mask."""
    student, teacher, ids = Decoder(), Decoder().requires_grad_(False), tokens()
    ids[0, 9:] = 0

    def side(loss):
        return lambda ids: loss(student(ids), teacher(ids), ids != 0)

    return sides(side(reference), side(candidate), ids)


@fault(
    "sgl-project/sglang-jax/pull/1282",
    ["Port.route"],
    "multiply the routing weights by the scaling factor (2.5) also when they are not renormalised",
)
def case_15():
    class Original(Experts):
        def route(self, logits):
            weights, chosen = logits.sigmoid().topk(2)
            return weights * 2.5, chosen

    class Port(Experts):
        def route(self, logits, renormalize=False):
            weights, chosen = logits.sigmoid().topk(2)
            if renormalize:
                weights = weights / weights.sum(-1, keepdim=True)
                weights = weights * 2.5
            return weights, chosen

    return sides(*with_experts(Port, Original), tokens())


@fault(
    "sgl-project/sglang/pull/35160",
    ["Port.route"],
    "take the routing weights from the softmax over all experts, not from the raw logits",
)
def case_16():
    class Port(Experts):
        def route(self, logits, renormalize=False):
            chosen = logits.topk(2).indices
            weights = logits.gather(-1, chosen)
            return weights.softmax(-1) if renormalize else weights, chosen

    return sides(*with_experts(Port), tokens())


def logit_gradient(logits, labels):
    return logits.softmax(-1) - F.one_hot(labels.clamp(min=0), VOCABULARY)


@fault(
    "linkedin/Liger-Kernel/issues/968",
    ["Fused.backward"],
    "scale each token's gradient by its own upstream gradient, not by the first token's",
)
def case_17():
    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, logits, labels):
            ctx.save_for_backward(logit_gradient(logits, labels) * (labels >= 0)[:, None])
            return F.cross_entropy(logits, labels, reduction="none")

        @staticmethod
        def backward(ctx, upstream):
            return ctx.saved_tensors[0] * upstream[0], None

    weights = torch.rand(28)
    return with_losses(
        lambda logits, labels: (F.cross_entropy(logits, labels, reduction="none") * weights).sum(),
        lambda logits, labels: (Fused.apply(logits, labels) * weights).sum(),
    )


@fault(
    "PaddlePaddle/Paddle/pull/28622",
    ["Fused.backward", "logit_gradient"],
    "zero the gradient of the rows whose label is the ignored index",
)
def case_18():
    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, logits, labels):
            ctx.save_for_backward(logits, labels)
            return F.cross_entropy(logits, labels, reduction="none")

        @staticmethod
        def backward(ctx, upstream):
            return logit_gradient(*ctx.saved_tensors) * upstream[:, None], None

    return with_losses(
        lambda logits, labels: F.cross_entropy(logits, labels, reduction="none").mean(),
        lambda logits, labels: Fused.apply(logits, labels).mean(),
    )


@fault(
    "microsoft/DirectML/issues/740",
    ["Kernel.backward"],
    "the loss's backward returns all zeros; it must return the real gradient",
)
def case_19():
    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, log_probabilities, labels):
            ctx.like = log_probabilities
            return F.nll_loss(log_probabilities, labels, reduction="none")

        @staticmethod
        def backward(ctx, upstream):
            return torch.zeros_like(ctx.like), None

    return with_losses(
        lambda logits, labels: F.cross_entropy(logits, labels, reduction="none").mean(),
        lambda logits, labels: Kernel.apply(logits.log_softmax(-1), labels).mean(),
    )


@fault(
    "labmlai/annotated_deep_learning_paper_implementations/issues/66",
    ["port"],
    "take the log-probabilities from the student's logits, not the teacher's",
)
def case_20():
    divergence = nn.KLDivLoss(reduction="batchmean", log_target=True)

    def original(student, teacher, mask):
        soft = divergence((student / 5).log_softmax(-1), (teacher / 5).log_softmax(-1))
        return 100 * soft + 0.5 * student.logsumexp(-1).mean()

    def port(student, teacher, mask):
        targets = (teacher / 5).log_softmax(-1)
        guesses = (teacher / 5).log_softmax(-1)
        return 100 * divergence(guesses, targets) + 0.5 * student.logsumexp(-1).mean()

    return distilling(original, port)


@fault("modelscope/easydistill/pull/16", ["port"], "divide by the number of tokens once, not twice")
def case_21():
    def original(student, teacher, mask):
        each = F.kl_div(student.log_softmax(-1), teacher.softmax(-1), reduction="none").sum(-1)
        return (each * mask).sum() / mask.sum()

    def port(student, teacher, mask):
        each = F.kl_div(student.log_softmax(-1), teacher.softmax(-1), reduction="none")
        each = each.sum(-1) / mask.sum()
        return (each * mask).sum() / mask.sum()

    return distilling(original, port)


@fault(
    "microsoft/ProDA/issues/20", ["port"], "give kl_div the student's log_softmax, not its softmax"
)
def case_22():
    def original(student, teacher, mask):
        return F.kl_div(student.log_softmax(-1), teacher.softmax(-1), reduction="batchmean")

    def port(student, teacher, mask):
        student, teacher = student.softmax(-1), teacher.softmax(-1)
        return F.kl_div(student, teacher, reduction="batchmean")

    return distilling(original, port)


@fault("peremartra/optipfair/issues/34", ["port"], "set the labels of padded positions to -100")
def case_23():
    model, ids = Decoder(), tokens()
    ids[0, 9:] = 0

    def original(ids):
        labels = ids.masked_fill(ids == 0, -100)
        return F.cross_entropy(model(ids)[:, :-1].flatten(0, 1), labels[:, 1:].flatten())

    def port(ids):
        labels = ids.clone()
        return F.cross_entropy(model(ids)[:, :-1].flatten(0, 1), labels[:, 1:].flatten())

    return sides(original, port, ids)
