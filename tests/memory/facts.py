from cortex_worker.models.memory import FactFilter, FactSearch
from tests.running_agent import ONE_TASK

MEMORY_ENABLED = {"enabled": True}


def build_fact(key, text, scope="user", entity="", date=""):
    return {"scope": scope, "entity": entity, "key": key, "text": text, "date": date}


def build_embedding_config(model, name="vectors-1", **overrides):
    """Return an `llm_access` config that uses the model `name` for embeddings."""
    provider = model.config | {"model": name, **overrides}
    return {"providers": {"vectors": provider}, "roles": {"embedding": "vectors"}}


async def capture_facts(agent, model, /, *facts, user_id="ana", **fields):
    model.queue_responses("memory", {"facts": list(facts)})
    return await agent.run_session("Note this.", ONE_TASK, user_id=user_id, **fields)


async def run_and_get_prompt(agent, model, request="Go on.", user_id="ana", **fields):
    """Run a new session, and return the prompt of its task."""
    await agent.run_session(request, ONE_TASK, user_id=user_id, **fields)
    return model.get_calls("t")[-1].text


async def fetch_fact_texts(agent, user_id="ana", query=None, **filters):
    memory = agent.services.memory
    if query:
        page = await memory.search(FactSearch(user_id=user_id, query=query))
    else:
        page = await memory.find(FactFilter(user_id=user_id, **filters))
    return [stored_fact.text for stored_fact in page.data]
