"""Sends one call to one model, and repeats a truncated request while `max_tokens` can increase."""

from functools import partial

from cortex_worker.base.errors import CortexError
from cortex_worker.llm.failures import may_be_caused_by_max_tokens
from cortex_worker.llm.model import Model, estimate_prompt_tokens
from cortex_worker.llm.output_limits import GROWTH_FACTOR
from cortex_worker.llm.request import Caller, Prompt
from cortex_worker.models.calls import Reply
from cortex_worker.models.suspensions import ModelCooldown

type ModelResult = Reply | CortexError | ModelCooldown


async def request_reply(model: Model, provider: str, caller: Caller, prompt: Prompt) -> ModelResult:
    """Return the reply, or the model's failure, which a fallback may handle.

    Other failures, such as an exhausted budget, are raised. `provider` is the model's name in the
    config. A journalled reply is not requested again.
    """
    send_request = partial(_send_request, model, provider, caller, prompt)
    reply = caller.journal.get_incomplete_reply(provider)
    if reply and reply.is_refusal:
        return reply
    if explicit_limit := prompt.max_tokens or model.config.max_tokens:
        if reply and explicit_limit <= (reply.max_tokens or 0):
            return reply
        return await send_request(explicit_limit)

    limits = model.output_limits
    maximum_limit = limits.get_maximum_limit(
        estimate_prompt_tokens(prompt), model.transport.server_context_window
    )
    initial_limit = max(
        limits.base, min(limits.get_initial_limit(caller.role, caller.budgets), maximum_limit)
    )
    max_tokens = initial_limit
    rejected_limit: int | None = None
    while True:
        if reply:
            truncated_limit = reply.max_tokens or limits.base
            maximum_limit = limits.get_maximum_limit(
                reply.spend.prompt_tokens, model.transport.server_context_window
            )
            max_tokens = min(max(truncated_limit * GROWTH_FACTOR, initial_limit), maximum_limit)
            if rejected_limit:
                max_tokens = min(max_tokens, rejected_limit // 2)
            if max_tokens <= truncated_limit:
                return reply
        can_decrease = reply is not None or max_tokens > limits.base
        result = await send_request(max_tokens)
        if isinstance(result, Reply):
            if result.is_truncated:
                reply = result
                continue
            if max_tokens != initial_limit:
                limits.learn_limit(caller.role, max_tokens)
        elif can_decrease and may_be_caused_by_max_tokens(result, is_prompt_accepted=bool(reply)):
            rejected_limit, max_tokens = max_tokens, limits.base
            continue
        return result


async def _send_request(
    model: Model, provider: str, caller: Caller, prompt: Prompt, max_tokens: int
) -> ModelResult:
    prompt = prompt._replace(max_tokens=max_tokens)
    async with caller.journal.reserve_budget(partial(model.estimate_max_cost, prompt)):
        try:
            reply = await model.send_prompt(caller, prompt)
        except (CortexError, ModelCooldown) as failure:
            return failure
        if reply.is_truncated:
            reply = reply.model_copy(update={"max_tokens": max_tokens})
        await caller.journal.record_reply(provider, reply)
    return reply
