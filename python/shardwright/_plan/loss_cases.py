"""When a step may be cut into micro-batches, and what its loss then costs, in words."""

from shardwright._model.loss_facts import LossFacts, LossKind


def why_share_stays_whole(
    mixes_samples: str | None, updates_buffers: bool, loss: LossFacts
) -> str | None:
    """Returns why micro-batches would change the result, or None if they would not."""
    if mixes_samples:
        return f"{mixes_samples} may mix samples"
    if updates_buffers:
        return "the model updates its buffers"
    return "the loss needs all rows at once" if loss.kind is LossKind.WHOLE else None


def may_take_two_passes(loss: LossFacts) -> bool:
    """Returns whether several micro-batches need a forward pass without a graph first."""
    return loss.kind in (LossKind.JOINT, LossKind.OPAQUE)


def describe_case(loss: LossFacts) -> str:
    case = {
        LossKind.ROW_TERMS: "The loss is a weighted sum of terms for each row",
        LossKind.JOINT: "The loss is not a sum of terms for each row",
        LossKind.OPAQUE: "The loss could not be followed, so it is given all the model's outputs",
        LossKind.WHOLE: "The loss can only run on the whole batch at once",
        LossKind.UNKNOWN: "How the loss depends on the rows is not known yet",
    }[loss.kind]
    return f"{case}: {loss.reason.rstrip('.')}." if loss.reason else f"{case}."


def describe_loss(loss: LossFacts, has_micro_batches: bool, has_replicas: bool) -> str:
    """Says which case applies and what it costs, in a way that holds for a batch of any size."""
    case = describe_case(loss)
    if loss.kind is LossKind.ROW_TERMS:
        return f"{case} It takes one pass."
    if loss.kind is LossKind.UNKNOWN:
        return f"{case} It is priced at one pass; give parallelize its loss_fn to be sure."
    one_pass = "It takes one pass" + ", with the replicas as one program" * has_replicas
    if not may_take_two_passes(loss):
        each = "Each micro-batch is taken for the whole batch"
        return f"{case} {each if has_micro_batches else one_pass}."
    size = f"{loss.bytes_per_row:,} byte{'s' * (loss.bytes_per_row != 1)}"
    cost = f"one more forward pass, and {size} kept for each row"
    if has_micro_batches:
        return f"{case} In several micro-batches it costs {cost}."
    return f"{case} {one_pass}. In several micro-batches it would cost {cost}."
