"""joint_kl_loss by its definition, in plain float64 PyTorch. It uses nothing that the library computes."""

import math

import torch
from batches import ACTIVATIONS
from torch.nn.functional import linear, logsigmoid


def logits_of(batch):
    encoder, predictor, weight = (
        t.cpu().double() for t in (batch.encoder_out, batch.predictor_out, batch.weight)
    )
    bias = None if batch.bias is None else batch.bias.cpu().double()
    return linear(ACTIVATIONS[batch.activation](encoder[:, :, None] + predictor[:, None]), weight, bias)


def log_probs(batch, logits):
    """Those of the tokens, and those of TDT's durations."""
    count = logits.shape[-1] - len(batch.durations or ())
    tokens, durations = logits[..., :count], logits[..., count:].log_softmax(-1)
    if not batch.hat:
        return tokens.log_softmax(-1), durations
    is_blank = torch.arange(count) == batch.blank % count
    blank = tokens[..., is_blank]
    labels = tokens.masked_fill(is_blank, -math.inf).log_softmax(-1) + logsigmoid(-blank)
    return torch.where(is_blank, logsigmoid(blank), labels), durations


def arcs(batch, b, tokens, durations):
    """Each arc as its cell, the cell that it leads to and its score, in the order of cells."""
    frames, columns, count = tokens.shape
    blank, is_monotonic = batch.blank % count, batch.rnnt_type != "regular"
    steps = list(zip(batch.durations or (), durations.unbind(-1), strict=True))
    zeros = torch.zeros(frames, columns)
    for t in range(frames):
        for u in range(columns):
            blanks = [(blank, d, score) for d, score in steps if d] if steps else [(blank, 1, zeros)]
            blanks += [(blank - 1 - i, d, zeros) for i, d in enumerate(batch.big_blank_durations or ())]
            for token, d, score in blanks:
                yield (t, u), (t + d, u), float(tokens[t, u, token] + score[t, u]) - batch.sigma
            if u + 1 == columns:
                continue
            if batch.windows is not None and not batch.windows[b, u, 0] <= t <= batch.windows[b, u, 1]:
                continue
            label = float(tokens[t, u, int(batch.targets[b, u])]) + batch.delay_penalty * (
                (frames - 1) / 2 - t
            )
            label += float(tokens[t, u + 1, blank]) if batch.rnnt_type == "constrained" else 0
            for d, score in steps or [(int(is_monotonic), zeros)]:
                if t + d < frames or is_monotonic:
                    yield (t, u), (t + d, u + 1), label + float(score[t, u]) - batch.sigma


def occupancy(batch, b, logits):
    """The probability that a path visits each cell, or zeros if there is no path."""
    frames, columns = logits.shape[:2]
    found = list(arcs(batch, b, *log_probs(batch, logits.detach())))
    alpha, beta = {(0, 0): 1.0}, {(frames, columns - 1): 1.0}
    for cell, to, score in found:
        alpha[to] = alpha.get(to, 0) + alpha.get(cell, 0) * math.exp(score)
    for cell, to, score in reversed(found):
        beta[cell] = beta.get(cell, 0) + beta.get(to, 0) * math.exp(score)
    paths = [[alpha.get((t, u), 0) * beta.get((t, u), 0) for u in range(columns)] for t in range(frames)]
    return torch.tensor(paths, dtype=torch.float64) / (beta.get((0, 0), 0) or 1)


def one_direction(batches, logits, weights, temperature):
    """Each utterance's cost and summed weights. The pairs hold the student's, then the teacher's."""
    costs, totals, teacher = [], [], batches[1]
    for b, labels in enumerate(teacher.target_lengths.tolist()):
        frames = int(teacher.logit_lengths[b % len(teacher.logit_lengths)])
        ours, theirs = (z[b, :frames, : labels + 1] for z in (logits[0], logits[1].detach()))
        w = occupancy(teacher, b, theirs) if weights == "occupancy" else torch.ones_like(theirs[..., 0])
        pairs = zip(*(log_probs(teacher, z / temperature) for z in (theirs, ours)), strict=True)
        costs.append((w * sum((p.exp() * (p - q).where(p > -math.inf, 0)).sum(-1) for p, q in pairs)).sum())
        totals.append(w.sum())
    return torch.stack([torch.stack(costs), torch.stack(totals)])


def joint_kl_loss(
    student, teacher, *, weights="occupancy", symmetric=False, temperature=1.0, reduction="mean"
):
    batches, logits = [student, teacher], [logits_of(student), logits_of(teacher)]
    result = one_direction(batches, logits, weights, temperature)
    if symmetric:
        result = (result + one_direction(batches[::-1], logits[::-1], weights, temperature)) / 2
    costs, totals = result
    if reduction == "mean_cell":
        return costs.sum() / totals.sum().detach()
    return {"none": costs, "sum": costs.sum(), "mean": costs.mean()}[reduction]
