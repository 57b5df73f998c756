agent:
  name: Researcher
  description: Finds the facts on a question.
  execution_mode: static

llm_access:
  default: {provider: anthropic, model: claude-sonnet-5-5}

task_types:
  - name: search
    description: Find the facts, with their sources.
    capability_hint: web_search
